"""The manual's code runs and prints what it shows, its quotes and signatures are real, and its links lead somewhere."""

import ast
import doctest
import importlib
import inspect
import io
import re
import sys
from contextlib import ExitStack, chdir
from datetime import timedelta
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import pytest

import lightning_sharedemb
from tests.support.logs import lightning_logging_to
from tests.support.ranks import Ranks

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.glob("*.md"))
PAGES = [ROOT / "README.md", *MANUAL]
OTHER_PAGES = [ROOT / "CHANGELOG.md", *(ROOT / name / "README.md" for name in ("benchmarks", "examples", "tests"))]
TUTORIAL = DOCS / "tutorial.md"


def blocks_of(page, kind):
    """The fenced blocks of a kind. A block of "text output" shows what the page's code prints."""
    return re.findall(rf"```{kind}\n(.*?)```", page.read_text(), re.DOTALL)


def run_script(code, folder):
    """Run code as a script in the folder, and return what it prints and what Lightning logs."""
    output = io.StringIO()
    with ExitStack() as stack:
        stack.enter_context(chdir(folder))
        stack.enter_context(patch.object(sys, "path", [str(folder), *sys.path]))
        for module in folder.glob("*.py"):
            stack.callback(sys.modules.pop, module.stem, None)
        stack.enter_context(lightning_logging_to(output))
        exec(code, {"print": partial(print, file=output)})
    return output.getvalue()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and blocks_of(page, "python")], ids=lambda page: page.name
)
def test_a_pages_code_runs_on_its_own(ranks, page, tmp_path):
    code = "".join(blocks_of(page, "python"))
    (tmp_path / "classifier.py").write_text(blocks_of(TUTORIAL, "python")[0])
    if "pytorch_lightning" in code:  # importing it redirects Lightning's log, which other tests read
        with Ranks(2) as own:
            outputs = own.run(run_script, code, tmp_path)
    elif "devices=2" in code:
        outputs = ranks(2).run(run_script, code, tmp_path)
    else:
        outputs = [run_script(code, tmp_path)]
    for shown in blocks_of(page, "text output"):
        assert all(shown.rstrip() in output for output in outputs), outputs


def test_the_tutorial_goes_from_ddp_to_serving(ranks, tmp_path, monkeypatch):
    files = {}
    for block in blocks_of(TUTORIAL, "python"):
        name = re.match(r"# (\w+\.py)", block)[1]
        files[name] = files.get(name, "") + block
    assert list(files) == ["classifier.py", "compare.py", "train.py", "resume.py", "serve.py"]
    (tmp_path / "classifier.py").write_text(files["classifier.py"])
    summary, classes = blocks_of(TUTORIAL, "text output")

    assert summary in ranks(2).run(run_script, files["compare.py"], tmp_path)[0]
    for rank, output in enumerate(ranks(2).run(run_script, files["train.py"], tmp_path)):
        assert f"rank {rank} holds the ids range({rank}, 100000, 2)" in output
    assert "Restored all states" in ranks(3).run(run_script, files["resume.py"], tmp_path)[0]

    for name in [name for name in sys.modules if name.partition(".")[0] == "lightning_sharedemb"]:
        monkeypatch.setitem(sys.modules, name, None)  # serving must not import it
    assert classes in run_script(files["serve.py"], tmp_path)


def strings_in(node):
    """The strings under a node, without docstrings. Each field of an f-string becomes a NUL."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else "\0" for part in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from strings_in(child)


@cache
def messages():
    sources = (ROOT / "lightning_sharedemb").rglob("*.py")
    return [text for source in sources for text in strings_in(ast.parse(source.read_text()))]


def is_in_a_message(quote):
    """Whether one message has all parts of the quote in order. In a quote, `...` stands for any text."""
    pattern = re.compile(".+".join(re.escape(part.strip()) for part in quote.split("...")), re.DOTALL)
    return any(map(pattern.search, messages()))


def test_the_errors_page_quotes_real_messages():
    tables = re.findall(r"^\| message \|.*\n.*\n((?:\|.*\n)+)", (DOCS / "errors.md").read_text(), re.MULTILINE)
    rows = [re.findall(r"`([^`]+)`", row.split("|")[1]) for table in tables for row in table.splitlines()]
    assert len(rows) >= 25 and all(rows)
    assert [quote for quotes in rows for quote in quotes if not is_in_a_message(quote)] == []
    assert not is_in_a_message("which has rows 0 to ... looked up id")


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]


def test_the_reference_has_the_signature_of_every_public_name():
    text = "".join(blocks_of(DOCS / "reference.md", "text"))
    signatures = dict(re.findall(r"^([\w.]+)\((.*?)\)$", text, re.MULTILINE | re.DOTALL))
    assert {name.partition(".")[0] for name in signatures} == set(lightning_sharedemb.__all__)
    for name, parameters in signatures.items():
        documented = eval(f"(lambda {parameters}: None)", {"timedelta": timedelta})
        assert parameters_of(documented) == parameters_of(attrgetter(name)(lightning_sharedemb)), name


def test_the_manual_is_short_and_the_readme_lists_all_of_it():
    assert len(MANUAL) <= 18 and sum(len(page.read_text().split()) for page in MANUAL) <= 24_000
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_to_files_and_headings_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "name",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in sorted(ROOT.glob("lightning_sharedemb/**/*.py"))
        if ">>> " in path.read_text()
    ],
)
def test_the_examples_in_docstrings_give_what_they_show(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted and not result.failed
