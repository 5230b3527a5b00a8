"""`make test-gpu` finds every test that needs a GPU, and it and `make bench-gpu` need few packages."""

import ast
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
GPU_TESTS = re.search(r"^GPU_TESTS := (.*)$", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
PROMISED = {"torch", "lightning", "numba", "triton", "pytest", "lightning_sharedemb"}
THAT_COME_WITH_THEM = {"numpy", "packaging", "tqdm", "torchmetrics"}
WHERE_INSTALLED = {"fbgemm_gpu", "liger_kernel"}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_make_test_gpu_lists_every_file_with_gpu_tests():
    files = [path for path in ROOT.glob("tests/**/test_*.py") if path != Path(__file__)]
    marked = {path for path in files if re.search(r"mark\.gpu|\bON_GPU|test_contracts import device", path.read_text())}
    assert marked == {ROOT / name for name in GPU_TESTS}


def test_gpu_tests_and_benchmarks_import_only_the_promised_packages():
    others = "tests/conftest.py", "tests/support/preloaded.py", "benchmarks/gpu.py", "benchmarks/gpu_queries.py"
    files, packages = [ROOT / name for name in (*GPU_TESTS, *others)], set()
    for path in files:  # which grows
        for name in imported_by(path):
            own = [folder / f"{name.replace('.', '/')}.py" for folder in (ROOT, ROOT / "benchmarks")]
            if name.startswith(("tests", "harness")):
                files += [file for file in own if file.exists() and file not in files]
            else:
                packages.add(name.partition(".")[0])
    assert packages - sys.stdlib_module_names <= PROMISED | THAT_COME_WITH_THEM | WHERE_INSTALLED
