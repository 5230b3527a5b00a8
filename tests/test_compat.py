"""What the package assumes of Lightning, torch and its own layout."""

import ast
import inspect
import re
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from torchmetrics import Metric

import lightning_sharedemb
from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed import signal_compat
from lightning_sharedemb.joint import compat
from tests.support.models import IDS, Scored, plain
from tests.support.scenario import quiet_trainer

PACKAGE = Path(lightning_sharedemb.__file__).parent
PICKLED = Path(__file__).parent / "data" / "pickled_by_0.1.1.pt"
LAYERS = ["kernels", "distributed", "storage", "embedding", "sync", "optim", "joint", "strategy", "trainer"]
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
ARGUMENTS = {
    "on_advance_end": {"data_fetcher", ""},
    "_sigterm_notifier_fn": {"signum _"},
    "_slurm_sigusr_handler_fn": {"signum _"},
    "_should_check_val_fx": {"data_fetcher"},
    "_training_step": {"kwargs"},
    "_update_learning_rates": {"interval update_plateau_schedulers"},
    "update_lr_schedulers": {"interval update_plateau_schedulers"},
    "_get_monitor_value": {"key"},
    "_prepare_dataloader": {"dataloader shuffle mode"},
    "metrics": {"on_step"},
    "update_metrics": {"key value batch_size"},
    "_after_closure": {"model optimizer"},
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_folder_imports_only_from_those_above_it_and_only_the_last_two_import_lightning():
    for path, tree in SOURCES.items():
        level = LAYERS.index(path.parts[0]) if len(path.parts) > 1 else len(LAYERS) * (path.stem == "__init__") - 1
        for name in imports(tree):
            first, second, *_ = f"{name}.".split(".")
            assert first != "lightning" or path.parts[0] in ("joint", "strategy"), (path, name)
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
            used |= {part for name in imports(tree) for part in name.split(".")}
            assert not {name for name in used if re.match("_[a-zA-Z]", name)} - ours, path


def test_only_the_designed_names_are_exported():
    assert set(lightning_sharedemb.__all__) == {
        *("JointModule", "SharedEmbedding", "SharedEmbeddingStrategy", "StatisticsSync"),
        *("RowWiseAdagrad", "broadcast", "read_tokens", "extract_model", "to_plain", "EmbeddingCollection"),
        "KeyedEmbedding",
    }


def test_every_trainer_method_exists_with_the_arguments_that_we_wrap():
    trainer = quiet_trainer()
    found = [value for name, value in vars(compat).items() if name.isupper()]
    methods = [method for value in found for method in (value if isinstance(value, list) else [value])]
    methods = [method for method in methods if isinstance(method, compat.TrainerMethod)]
    assert len(methods) > 20
    for method in methods:
        arguments = " ".join(inspect.signature(getattr(method.of(trainer), method.name)).parameters)
        assert arguments in ARGUMENTS.get(method.name, {""}), method
    assert hasattr(trainer, compat.TRAINER_RESULTS) and hasattr(trainer.strategy, compat.STRATEGY_OPTIMIZERS)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (_MultiProcessingLauncher._wrapping_function, "self process_idx trainer function args kwargs return_queue"),
        (_MultiProcessingLauncher._collect_rank_zero_results, "self trainer results"),
        (_MultiProcessingLauncher._recover_results_in_main_process, "self worker_output trainer"),
        (torch.GradScaler._unscale_grads_, "self optimizer inv_scale found_inf allow_fp16"),
        (torch.nn.Module._save_to_state_dict, "self destination prefix keep_vars"),
        (
            torch.nn.Module._load_from_state_dict,
            "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs",
        ),
        (Metric._sync_dist, "self dist_sync_fn process_group"),
        (
            torch.nn.modules._functions.SyncBatchNorm.forward,
            "self input weight bias running_mean running_var eps momentum",
        ),
    ],
)
def test_overridden_methods_keep_their_arguments(function, arguments):
    assert " ".join(inspect.signature(function).parameters).startswith(arguments)


def test_torchs_private_helpers():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.ones(())]
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    copies, before = [torch.zeros(3, 2), torch.zeros(())], torch_compat.version(flat)
    torch_compat.copy_all(copies, torch_compat.unflatten(flat.add_(1), tensors))
    torch.testing.assert_close(copies, [tensor + 1 for tensor in tensors])
    assert torch_compat.version(flat) == before + 1
    sparse = torch.sparse_coo_tensor([[2, 0]], [5.0, 6.0], (3,), check_invariants=True)
    assert [part.tolist() for part in torch_compat.sparse_parts(sparse)] == [[[2, 0]], [5, 6]]
    weight = torch.ones(1, requires_grad=True)
    assert torch_compat.gradient_hooks(weight) == 0 and not torch_compat.inside_ddp_forward()
    weight.register_hook(print)
    assert torch_compat.gradient_hooks(weight) == 1 and torch_compat.accumulation_hooks(weight) == 0
    weight.register_post_accumulate_grad_hook(print)
    assert torch_compat.gradient_hooks(weight) == 2 and torch_compat.accumulation_hooks(weight) == 1
    assert torch_compat.memory_holds_values(weight) and not torch_compat.ops_are_observed()
    assert torch.optim.Adam([weight], fused=True)._step_supports_amp_scaling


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


def test_objects_that_release_0_1_1_pickled_still_work(ranks):
    saved = torch.load(PICKLED, weights_only=False)
    assert torch.equal(saved["pending"].full_tensor(), saved["values"])
    assert torch.equal(saved["plain"].bag(torch.tensor([[0, 2]]), mode="sum")[0], saved["values"][[0, 2]].sum(0))
    assert saved["optimizer"].param_groups[0]["params"][0] is saved["joint"]["b"].embed.weight
    assert ranks(2).run(fit_pickled) == [(2, "collective", True)] * 2


def fit_pickled():
    saved = torch.load(PICKLED, weights_only=False)
    trainer = quiet_trainer(2, saved["strategy"], callbacks=[saved["callback"]], max_steps=2, limit_val_batches=0)
    trainer.fit(saved["joint"])
    return (
        trainer.global_step,
        trainer.strategy.transport,
        torch.equal(saved["joint"]["a"].embed.full_tensor(), saved["values"]),
    )
