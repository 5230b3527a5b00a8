import runpy
import sys

import pytest

from tests.support import scripts
from tests.support.recipes import EXAMPLES


@pytest.fixture
def launch(tmp_path):
    """Run a recipe in an empty folder, which it must leave empty, and return what it printed."""

    def run(name, *arguments):
        (folder := tmp_path / "cwd").mkdir()
        output = scripts.run(EXAMPLES / f"{name}.py", *arguments, cwd=folder, spares=3, timeout=240)
        assert not list(folder.iterdir())
        return output

    return run


@pytest.fixture
def exits(monkeypatch, capsys):
    """Run a recipe that stops before it trains, and return its exit status and what it printed."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [f"{name}.py", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return stop.value.code, "".join(capsys.readouterr())

    return run
