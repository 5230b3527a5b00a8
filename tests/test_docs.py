"""The manual's code runs, its links lead somewhere, and the package works when installed from a wheel."""

import doctest
import importlib
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_blocks(blocks, folder):
    namespace = {}
    with chdir(folder):
        for block in blocks:
            exec(block, namespace)
    return [namespace["trainer"].state.finished] if "trainer" in namespace else [True]


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs_after_the_readmes_definitions(ranks, page, tmp_path):
    (tmp_path / "glove.6B.50d.txt").write_text("the 1 2\nof 3 4\n")
    definitions = code_of(PAGES[0])[0].partition("trainer = ")[0]
    assert ranks(2).run(run_blocks, [definitions, *code_of(page)], tmp_path) == [[True]] * 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "name",
    [
        "distributed.groups",
        "distributed.meetings",
        "distributed.placement",
        "distributed.row_map",
        "embedding.collection",
        "embedding.keyed.module",
        "embedding.module",
        "embedding.views.geometry",
        "optim.rowwise",
        "sync.values",
    ],
)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(f"lightning_sharedemb.{name}"))
    assert result.attempted and not result.failed


def test_the_readmes_example_runs_from_an_installed_wheel(tmp_path):
    def run(*arguments, **options):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=240, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "lightning_sharedemb", source / "lightning_sharedemb", ignore=shutil.ignore_patterns("__py*")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run("-m", "build", "--wheel", "--no-isolation", source)
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *(source / "dist").iterdir())
    assert (site / "lightning_sharedemb" / "py.typed").exists()
    # Ranks share stdout, where a line from one can land inside a line from another. So each reports in a file.
    report = """
import pathlib, lightning_sharedemb
pathlib.Path(f"origin{trainer.global_rank}").write_text(lightning_sharedemb.__file__)
"""
    (tmp_path / "example.py").write_text(code_of(PAGES[0])[0] + report)
    output = run("example.py", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert "nearest to 6: [6, " in output
    for rank in range(2):
        assert Path((tmp_path / f"origin{rank}").read_text()).is_relative_to(site)
