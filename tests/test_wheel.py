"""The package works when pip has built it from a git URL and installed it outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Ranks share stdout, where a line from one can land inside a line from another. So each reports in a file.
REPORT = """
import pathlib, lightning_sharedemb
pathlib.Path(f"origin{trainer.global_rank}").write_text(lightning_sharedemb.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commit_a_copy(folder):
    shutil.copytree(ROOT / "lightning_sharedemb", folder / "lightning_sharedemb")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "--message", "A copy"]):
        run("git", *arguments, cwd=folder)


def test_the_readmes_example_runs_from_a_wheel_of_a_git_url(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    commit_a_copy(source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, f"git+{source.as_uri()}")
    for path in [*ROOT.glob("lightning_sharedemb/**/*.py"), ROOT / "lightning_sharedemb" / "py.typed"]:
        assert (site / path.relative_to(ROOT)).exists(), path

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example + REPORT)
    output = run(sys.executable, "example.py", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert "nearest to 6: [6, " in output
    for rank in range(2):
        assert Path((tmp_path / f"origin{rank}").read_text()).is_relative_to(site)
