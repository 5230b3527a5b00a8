"""The rules of the package's layout: who imports whom, and what is exported."""

import ast
import graphlib
import importlib.util
import re
from collections import Counter
from pathlib import Path

import lightning_sharedemb

PACKAGE = Path(lightning_sharedemb.__file__).parent
LAYERS = ["base", "kernels", "ranks", "transport", "files", "store", "table", "queries", "weight", "embedding"]
LAYERS += ["serving", "sync", "optim", "runs", "trainer", "fabric", "pytorch_lightning"]
LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports(path, tree):
    """The full names of what a module imports anywhere, so also in a function or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join([PACKAGE.name, *path.parent.parts])
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_files(path):
    """The files of the package that define what a file imports."""
    for name in imports(path, SOURCES[path]):
        first, *parts = name.split(".")
        if first == PACKAGE.name:
            module, parent = Path(*parts), Path(*parts[:-1])
            files = [module.with_suffix(".py"), module / "__init__.py", Path(f"{parent}.py"), parent / "__init__.py"]
            yield next(file for file in files if file in SOURCES)


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({path: set(imported_files(path)) for path in SOURCES}).prepare()


def test_only_the_public_modules_and_the_files_that_choose_a_kind_of_table_know_of_keyed_tables():
    public, choosers = ("embedding", "__init__.py"), (Path("runs/plan.py"), Path("serving/tables.py"))
    for path in SOURCES:
        if not (path.parts[0] in public or "keyed" in path.parts or path in choosers):
            assert not [file for file in imported_files(path) if "keyed" in file.parts], path
            assert "is_keyed" not in (PACKAGE / path).read_text(), path


def test_only_the_two_strategies_have_one_name():
    classes = [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    names = Counter(node.name.lstrip("_") for node in classes)
    assert {name: count for name, count in names.items() if count > 1} == {"SharedEmbeddingStrategy": 2}


def test_a_folder_imports_only_from_those_above_it_and_only_one_module_imports_lightning():
    for path, tree in SOURCES.items():
        level = LAYERS.index(path.parts[0]) if len(path.parts) > 1 else len(LAYERS) * (path.stem == "__init__") - 1
        for name in imports(path, tree):
            first, second, *_ = f"{name}.".split(".")
            assert first not in LIGHTNING or path == Path("trainer/base/framework.py"), (path, name)
            assert first != PACKAGE.name or second not in LAYERS[level + 1 :], (path, name)


def test_private_names_of_others_stand_in_the_compatibility_files():
    nodes = [node for path, tree in SOURCES.items() if not path.stem.endswith("compat") for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {"_target", "_own", "_exit", "_replace"}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    ours |= {node.id for node in stored if isinstance(node, ast.Name)}
    ours |= {node.attr for node in stored if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    for path, tree in SOURCES.items():
        if not path.stem.endswith("compat"):
            used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            used |= {part for name in imports(path, tree) for part in name.split(".")}
            assert not {name for name in used if re.match("_[a-zA-Z]", name)} - ours, path


def test_the_folders_that_are_loaded_for_each_namespace_import_each_other_relatively():
    absolute = re.compile(r"^\s*(from|import) lightning_sharedemb(\.| import .*\b)(trainer|fabric)\b", re.MULTILINE)
    for path in (*PACKAGE.glob("trainer/**/*.py"), *PACKAGE.glob("fabric/*.py")):
        assert not absolute.search(path.read_text()), path


def test_only_the_designed_names_are_exported():
    assert set(lightning_sharedemb.__all__) == {
        *("JointModule", "SharedEmbedding", "SharedEmbeddingStrategy", "StatisticsSync"),
        *("RowWiseAdagrad", "broadcast", "read_tokens", "extract_model", "to_plain", "EmbeddingCollection"),
        *("KeyedEmbedding", "all_reduce", "publish", "load_published", "fabric", "TableMonitor"),
    }
