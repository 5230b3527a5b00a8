"""A case, run by the strategy on real ranks."""

import os

import torch

from lightning_sharedemb import JointModule, KeyedEmbedding, SharedEmbedding
from tests.support.networks import batch_of, build
from tests.support.oracle import reference
from tests.support.scenario import KEYS, assert_same, code_paths, quiet_trainer


class Batches:
    """One model's loader, whose batches depend on the rank that reads it."""

    def __init__(self, case, name):
        self.case, self.name = case, name

    def __len__(self):
        return self.case.length(self.name, self.rank)

    def __iter__(self):
        return (batch_of(self.case, self.name, self.rank, index) for index in range(len(self)))

    @property
    def rank(self):
        return torch.distributed.get_rank() if self.case.size > 1 else 0


def this_rank(case):
    return int(os.environ.get("LOCAL_RANK", 0)) + int(os.environ.get("NODE_RANK", 0)) * (case.size // case.hosts)


def prepare(case, strategy=None, **options):
    models, _ = build(case, this_rank(case), ours=True)
    loaders = {name: Batches(case, name) for name in models}
    placement = None
    if any(model.ranks for model in case.models.values()):
        placement = {name: case.ranks_of(name) for name in models}
    root = (
        JointModule(models, turns=case.turns, loss_weights={n: m.weight for n, m in case.models.items()})
        if len(models) > 1
        else None
    )
    if root is None:
        (root,), (loaders,) = models.values(), loaders.values()
    settings = {
        "devices": case.size // case.hosts,
        "num_nodes": case.hosts,
        "max_epochs": case.epochs,
        "accumulate_grad_batches": case.accumulate,
        "gradient_clip_val": case.clip,
        "gradient_clip_algorithm": case.clip_by,
        "precision": "64-true" if case.double else "32-true",
    }
    strategy = {
        "transport": case.transport,
        "placement": placement,
        "device_memory": case.device_memory,
        **(strategy or {}),
    }
    return quiet_trainer(strategy=strategy, **{**settings, **options}), root, loaders


def weights_of(root):
    """Every parameter, whole, under the names of a JointModule."""
    models = root.models if isinstance(root, JointModule) else {"a": root}
    return {
        f"{name}.{path}.{key}".replace("..", "."): _whole(module, parameter)
        for name, model in models.items()
        for path, module in model.named_modules()
        for key, parameter in module.named_parameters(recurse=False)
    }


def _whole(module, parameter):
    """A keyed table gives a row for each of KEYS, and a last column that says whether it is stored."""
    if isinstance(module, KeyedEmbedding):
        is_stored = torch.isin(KEYS, module.keys())
        assert len(module) == int(is_stored.sum())
        return torch.cat([module(KEYS).detach(), is_stored[:, None]], 1)
    return module.full_tensor() if isinstance(module, SharedEmbedding) else parameter.detach().cpu().clone()


def train(case, strategy=None, ckpt_path=None, save=None, **options):
    trainer, root, loaders = prepare(case, strategy, **options)
    with code_paths(case.like_nccl, case.like_gpu):
        trainer.fit(root, loaders, ckpt_path=ckpt_path)
    if save:
        trainer.save_checkpoint(save)
    return weights_of(root)


def check(ranks, case, **options):
    results = ranks(case.size, case.hosts).run(train, case, **options)
    assert_same(results, reference(case), 1e-9 if case.double else 2e-5)
