"""A small model for tests that need behaviour of their own, given as functions in place of its hooks."""

import os
from contextlib import ExitStack, contextmanager
from types import MethodType

import lightning as L
import torch
import torch.distributed as dist
from torch import nn

from lightning_sharedemb import KeyedEmbedding, SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.table import shard_gradient
from lightning_sharedemb.table import table as table_file
from lightning_sharedemb.transport import sharded
from lightning_sharedemb.transport.copies import room_for_copy
from lightning_sharedemb.weight.views import matrix, source
from tests.support.scenario import Loader

IDS = Loader(*(torch.tensor(ids) for ids in ([0, 1, 1, 7], [2, 3, 0, 0], [9, 8, 1, 4], [5, 5, 5, 6])))


def rank():
    """Ranks that have not had a run yet are in no process group."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("TEST_RANK", 0))


def split_ids(size):
    """This rank's part of each batch of IDS."""
    return Loader(*(ids[int(os.environ.get("LOCAL_RANK", 0)) :: size] for ids in IDS))


@contextmanager
def largest_copy():
    """Make small tables count as large. Notes the most rows that are copied at once, and how many views fetch."""
    sizes, look_up = {"copied": 0, "fetched": 0}, source.look_up_one

    def noting_room(use, name, shape, *rest):
        sizes["copied"] = max(sizes["copied"], shape[0])
        return room_for_copy(use, name, shape, *rest)

    def noting_look_up(feature, given):
        sizes["fetched"] += len(given.ids)
        return look_up(feature, given)

    with ExitStack() as stack:
        stack.enter_context(patched(matrix, BLOCK_ELEMENTS=100))
        stack.enter_context(patched(source, look_up_one=noting_look_up))
        for module in (table_file, shard_gradient, sharded):
            stack.enter_context(patched(module, room_for_copy=noting_room))
        yield sizes


def start():
    return torch.linspace(-1, 1, 30).view(10, 3).sin()


def shared(**options):
    return SharedEmbedding.from_pretrained(start(), freeze=False, **options)


def plain(**options):
    return nn.Embedding.from_pretrained(start(), freeze=False, **{"sparse": True, **options})


def keyed():
    table = KeyedEmbedding(3)
    table.load_state_dict({"keys": torch.arange(10), "weight": start()}, strict=False)
    return table


def whole(table):
    return table.full_tensor() if isinstance(table, SharedEmbedding) else table.weight.detach().clone()


class Tiny(L.LightningModule):
    def __init__(self, embed=None, **hooks):
        super().__init__()
        self.embed = shared() if embed is None else embed
        self.head = nn.Linear(3, 1)
        with torch.no_grad():
            self.head.weight.copy_(torch.tensor([[0.5, -1.0, 2.0]]))
            self.head.bias.fill_(0.1)
        self.seen = []
        for name, hook in hooks.items():
            setattr(self, name, MethodType(hook, self))

    def forward(self, ids):
        return self.head(self.embed(ids))

    def loss(self, ids):
        return (self(ids).float() - 1).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def weights(self):
        return {"embed": whole(self.embed), "head": self.head.weight.detach().clone()}


class Scored(Tiny):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", self.loss(batch), sync_dist=True, batch_size=len(batch))

    test_step = validation_step


def by_hand(steps, model=None):
    """The weights after plain SGD in one process. Each step is the batches of its ranks, with None for no loss."""
    model = model or Tiny(plain())
    optimizer = model.configure_optimizers()
    for batches in steps:
        optimizer.zero_grad()
        for batch in batches:
            if batch is not None:
                (model.loss(batch) / len(batches)).backward()
        optimizer.step()
    return model.weights()


def same_everywhere(epochs=1, batches=IDS.batches):
    return by_hand([[batch] for batch in batches] * epochs)
