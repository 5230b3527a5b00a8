"""What the package assumes of Lightning and of its own layout."""

import ast
import importlib.util
import inspect
import pickle
import re
import signal
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from torchmetrics import Metric

import lightning_sharedemb
from lightning_sharedemb.ranks import signal_compat
from lightning_sharedemb.trainer import compat, framework, lightning_names
from tests.support.models import IDS, Scored, Tiny, plain
from tests.support.scenario import quiet_trainer
from tests.support.versions import needs_lightning_2_6

PACKAGE = Path(lightning_sharedemb.__file__).parent
LAYERS = ["base", "kernels", "ranks", "transport", "files", "embedding", "sync", "optim", "trainer"]
LAYERS += ["pytorch_lightning"]
LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
ARGUMENTS = {
    "advance": {"data_fetcher"},
    "on_advance_end": {"data_fetcher", ""},
    "_sigterm_notifier_fn": {"signum _"},
    "_slurm_sigusr_handler_fn": {"signum _"},
    "_should_check_val_fx": {"data_fetcher"},
    "_training_step": {"kwargs"},
    "_update_learning_rates": {"interval update_plateau_schedulers"},
    "update_lr_schedulers": {"interval update_plateau_schedulers"},
    "_get_monitor_value": {"key"},
    "_prepare_dataloader": {"dataloader shuffle mode"},
    "_resolve_sampler": {"dataloader shuffle mode"},
    "run": {"data_fetcher", "optimizer batch_idx kwargs"},
    "on_batch_start": {"batch dataloader_idx"},
    "update_eval_step_metrics": {"step"},
    "_evaluation_step": {"batch batch_idx dataloader_idx dataloader_iter"},
    "_predict_step": {"batch batch_idx dataloader_idx dataloader_iter"},
    "metrics": {"on_step"},
    "update_metrics": {"key value batch_size"},
    "_after_closure": {"model optimizer"},
}


def imports(path, tree):
    """The full names of what a module imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join([PACKAGE.name, *path.parent.parts])
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_a_folder_imports_only_from_those_above_it_and_only_one_module_imports_lightning():
    for path, tree in SOURCES.items():
        level = LAYERS.index(path.parts[0]) if len(path.parts) > 1 else len(LAYERS) * (path.stem == "__init__") - 1
        for name in imports(path, tree):
            first, second, *_ = f"{name}.".split(".")
            assert first not in LIGHTNING or path == Path("trainer/framework.py"), (path, name)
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
    absolute = re.compile(r"^\s*(from|import) lightning_sharedemb(\.| import .*\b)trainer\b", re.MULTILINE)
    for path in PACKAGE.glob("trainer/**/*.py"):
        assert not absolute.search(path.read_text()), path


def private_names(text):
    return set(re.findall(r"(?:[.\"]|[(,] ?(?=\w+=))(_[a-zA-Z]\w*)", text))


@pytest.mark.parametrize(
    ("module", "listed", "optional"),
    [
        (
            compat,
            lightning_names,
            "_broadcast_sigterm_tensor _hparams_name _hparams_initial _orig_mod",
        ),
    ],
)
def test_each_private_name_is_checked_at_start_up_or_may_be_absent(module, listed, optional):
    checked = private_names(inspect.getsource(listed))
    for method in compat.REQUIRED_METHODS:
        checked |= private_names(f".{method.path}.{method.name}")
    assert private_names(inspect.getsource(module)) - checked == set(optional.split())


def test_a_missing_name_of_lightning_stops_the_import(monkeypatch):
    monkeypatch.delattr("lightning.pytorch.trainer.call._call_strategy_hook")
    with pytest.raises(ImportError, match=r"needs: lightning.pytorch.trainer.call._call_strategy_hook. Install"):
        importlib.reload(framework)


def test_missing_names_of_a_trainer_stop_a_run_before_it_starts_a_process(monkeypatch):
    trainer = quiet_trainer(2)
    monkeypatch.delattr(type(trainer.fit_loop.epoch_loop), "_get_monitor_value")
    del trainer.validate_loop._module_mode
    with pytest.raises(ImportError, match=r"_module_mode, Trainer.fit_loop.epoch_loop._get_monitor_value.*lightning>="):
        trainer.fit(Scored(plain()), IDS)
    assert not trainer.strategy.launcher.procs


def test_only_the_designed_names_are_exported():
    assert set(lightning_sharedemb.__all__) == {
        *("JointModule", "SharedEmbedding", "SharedEmbeddingStrategy", "StatisticsSync"),
        *("RowWiseAdagrad", "broadcast", "read_tokens", "extract_model", "to_plain", "EmbeddingCollection"),
        *("KeyedEmbedding", "all_reduce"),
    }


def test_every_trainer_method_exists_with_the_arguments_that_we_wrap():
    trainer = quiet_trainer()
    found = [value for name, value in vars(compat).items() if name.isupper()]
    methods = [method for value in found for method in (value if isinstance(value, list) else [value])]
    methods = [method for method in methods if isinstance(method, compat.TrainerMethod)]
    assert len(methods) > 20
    assert set(methods) == {*compat.REQUIRED_METHODS, compat.SIGTERM_BROADCAST}
    for method in compat.REQUIRED_METHODS:
        arguments = " ".join(inspect.signature(getattr(method.of(trainer), method.name)).parameters)
        assert arguments in ARGUMENTS.get(method.name, {""}), method
    assert hasattr(trainer, compat.TRAINER_RESULTS) and hasattr(trainer.strategy, compat.STRATEGY_OPTIMIZERS)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (_MultiProcessingLauncher._wrapping_function, "self process_idx trainer function args kwargs return_queue"),
        (_MultiProcessingLauncher._collect_rank_zero_results, "self trainer results"),
        (_MultiProcessingLauncher._recover_results_in_main_process, "self worker_output trainer"),
        (Metric._sync_dist, "self dist_sync_fn process_group"),
    ],
)
def test_overridden_methods_keep_their_arguments(function, arguments):
    assert " ".join(inspect.signature(function).parameters).startswith(arguments)


def test_pythons_private_signal_functions():
    before = signal_compat.set_handler(signal.SIGUSR2, print)
    try:
        assert signal.getsignal(signal.SIGUSR2) is signal_compat.get_handler(signal.SIGUSR2) is print
        assert (signal.SIGUSR2, print) in signal_compat.python_handlers()
    finally:
        signal_compat.set_handler(signal.SIGUSR2, before)


def test_what_lightning_does_after_a_batch():
    def note(self, *_):
        fetcher = self.trainer.fit_loop._data_fetcher
        self.seen.append((compat.is_last_batch(self.trainer), compat.fetches_next(self.trainer, fetcher)))

    model = Scored(plain(), on_train_batch_end=note)
    quiet_trainer(1, "auto", val_check_interval=2).fit(model, IDS, IDS)
    assert model.seen == [(False, True), (False, False), (False, True), (True, False)]


def save_a_fraction(path, plugins):
    hooks = {
        "on_save_checkpoint": lambda self, checkpoint: checkpoint.update(third=Fraction(1, 3)),
        "on_load_checkpoint": lambda self, checkpoint: self.seen.append(checkpoint["third"]),
    }
    model, trainer = Tiny(plain(), **hooks), quiet_trainer(plugins=plugins)
    trainer.fit(model, IDS)
    trainer.save_checkpoint(path)
    return model


@needs_lightning_2_6
@pytest.mark.parametrize("plugins", [[], [TorchCheckpointIO()]], ids=["our files", "a plugin"])
def test_a_checkpoint_that_holds_any_object_resumes_if_the_trainer_is_told_to(plugins, tmp_path):
    model = save_a_fraction(tmp_path / "a.ckpt", plugins)
    quiet_trainer(plugins=plugins, max_epochs=2).fit(model, IDS, ckpt_path=tmp_path / "a.ckpt", weights_only=False)
    assert model.seen == [Fraction(1, 3)]


def test_a_trainer_without_weights_only_loads_only_the_classes_that_are_allowed(monkeypatch, tmp_path):
    monkeypatch.setattr(compat, "LOADING_TAKES_WEIGHTS_ONLY", False)
    model = save_a_fraction(tmp_path / "a.ckpt", [])
    with pytest.raises(pickle.UnpicklingError, match=r"(?s)Fraction.*If you trust.*add_safe_globals"):
        quiet_trainer(max_epochs=2).fit(model, IDS, ckpt_path=tmp_path / "a.ckpt")
    with torch.serialization.safe_globals([Fraction]):
        quiet_trainer(max_epochs=2).fit(model, IDS, ckpt_path=tmp_path / "a.ckpt")
    assert model.seen == [Fraction(1, 3)]
