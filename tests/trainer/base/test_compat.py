"""What the package assumes of Lightning."""

import ast
import inspect
import pickle
from fractions import Fraction

import pytest
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from lightning.pytorch.utilities import CombinedLoader
from torchmetrics import Metric
from typing_extensions import override

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.trainer.base import compat, private
from tests.support.models import IDS, Scored, Tiny, plain
from tests.support.scenario import quiet_trainer
from tests.support.versions import needs_lightning_2_6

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
    "run": {"", "data_fetcher", "optimizer batch_idx kwargs"},
    "on_batch_start": {"batch dataloader_idx"},
    "update_eval_step_metrics": {"step"},
    "_evaluation_step": {"batch batch_idx dataloader_idx dataloader_iter"},
    "_predict_step": {"batch batch_idx dataloader_idx dataloader_iter"},
    "metrics": {"on_step"},
    "update_metrics": {"key value batch_size"},
    "_after_closure": {"model optimizer"},
}


def test_missing_functions_of_lightning_stop_the_import_with_one_error(monkeypatch):
    monkeypatch.delattr("lightning.pytorch.trainer.call._call_strategy_hook")
    monkeypatch.delattr("lightning.pytorch.core.saving._load_state")
    expected = (
        r"needs: lightning.pytorch.trainer.call._call_strategy_hook, lightning.pytorch.core.saving._load_state. I"
    )
    with patched(private, _not_found=[]), pytest.raises(ImportError, match=expected):
        exec(inspect.getsource(compat), {"__package__": compat.__package__})


def test_a_method_that_overrides_none_of_lightnings_stops_the_import():
    with pytest.raises(ImportError, match=r"needs: CombinedLoader._renamed. Install"):

        @private.overrides
        class Ours(CombinedLoader):
            @override
            def _renamed(self):
                pass


def test_compat_reaches_no_private_name_past_the_checks():
    tree = ast.parse(inspect.getsource(compat))
    assert not [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr.startswith("_")]


def test_missing_names_of_a_trainer_stop_a_run_before_it_starts_a_process(monkeypatch):
    trainer = quiet_trainer(2)
    monkeypatch.delattr(type(trainer.fit_loop.epoch_loop), "_get_monitor_value")
    del trainer.validate_loop._module_mode
    with pytest.raises(
        ImportError, match=r"Trainer.fit_loop.epoch_loop._get_monitor_value, .*_module_mode.*lightning>="
    ):
        trainer.fit(Scored(plain()), IDS)
    assert not trainer.strategy.launcher.procs


def test_every_trainer_method_exists_with_the_arguments_that_we_wrap():
    trainer = quiet_trainer()
    found = [value for name, value in vars(compat).items() if name.isupper()]
    methods = [method for value in found for method in (value if isinstance(value, list) else [value])]
    methods = [method for method in methods if isinstance(method, private.Attribute) and method.kind is type(trainer)]
    assert len(methods) > 20
    for method in methods:
        arguments = " ".join(inspect.signature(method(trainer)).parameters)
        assert arguments in ARGUMENTS.get(method.name, {""}), method.path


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


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (_MultiProcessingLauncher._wrapping_function, "self process_idx trainer function args kwargs return_queue"),
        (_MultiProcessingLauncher._collect_rank_zero_results, "self trainer results"),
        (_MultiProcessingLauncher._recover_results_in_main_process, "self worker_output trainer"),
        (Metric._sync_dist, "self dist_sync_fn process_group"),
    ],
)
def test_the_methods_of_lightning_that_we_override_keep_their_arguments(function, arguments):
    assert " ".join(inspect.signature(function).parameters).startswith(arguments)
