"""A table that resumes from a smaller one, against a plain table that had the new rows all along."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_sharedemb import JointModule, SharedEmbedding, to_plain
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.store import initializer
from tests.support.models import IDS, Tiny, shared, start
from tests.support.scenario import MAKERS, Loader, assert_same, quiet_trainer

LATER = Loader(*[ids * 2 + 1 for ids in IDS])
OPTIMIZERS = {**MAKERS, "rprop": torch.optim.Rprop}
halves = partial(nn.init.constant_, val=0.5)


def grown(count=21, **options):
    return SharedEmbedding(count, 3, **{"init": halves, "growable": True, **options})


def model_with(table, optimizer):
    def configure(self):
        return OPTIMIZERS[optimizer](self.embed.parameters())

    return Tiny(table, configure_optimizers=configure)


def first_day(size, optimizer, sparse, path):
    (trainer := quiet_trainer(size)).fit(model_with(shared(sparse=sparse), optimizer), IDS)
    trainer.save_checkpoint(path)


def second_day(size, transport, optimizer, sparse, path, count=21, **options):
    model = model_with(grown(count, sparse=sparse, **options), optimizer)
    with patched(initializer, _BLOCK_ELEMENTS=12):
        quiet_trainer(size, {"transport": transport}, max_epochs=2).fit(model, LATER, ckpt_path=path)
    return model.weights()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("optimizer", "sparse"),
    [
        ("adagrad", True),
        ("rowwise", True),
        ("sparse_adam", True),
        ("momentum", True),
        ("adam", False),
        ("rprop", False),
    ],
)
def test_old_rows_keep_their_state_and_new_ones_start_fresh(ranks, transport, tmp_path, optimizer, sparse):
    values = torch.cat([start(), torch.full((11, 3), 0.5)])
    model = model_with(nn.Embedding.from_pretrained(values, freeze=False, sparse=sparse), optimizer)
    stepper = model.configure_optimizers()
    for ids in (*IDS, *LATER):
        stepper.zero_grad()
        model.loss(ids).backward()
        stepper.step()
    ranks(2).run(first_day, 2, optimizer, sparse, tmp_path / "old.ckpt")
    for size in (1, 3):
        results = ranks(size).run(second_day, size, transport, optimizer, sparse, tmp_path / "old.ckpt")
        assert_same(results, model.weights())


def test_a_checkpoint_of_a_size_that_the_table_cannot_take_is_refused_with_the_remedy(ranks, tmp_path):
    ranks(2).run(first_day, 2, "sgd", True, path := tmp_path / "old.ckpt")
    arguments = second_day, 2, "auto", "sgd", True, path
    ranks(2).fails(RuntimeError, ["has 10 rows, and the table has 21", "growable=True"], *arguments, growable=False)
    ranks(2).fails(RuntimeError, ["has 10 rows, and the table has 7", "cannot shrink"], *arguments, count=7)


def grow_with_aliases(path):
    """The growable table is the second of two that are shared by path, and a layer is tied to them."""
    for epochs, count in enumerate((10, 14), 1):
        first, second = Tiny(SharedEmbedding(count, 3, init=halves)), Tiny(grown(count))
        first.tied = nn.Linear(3, count, bias=False)
        first.tied.weight = first.embed.weight
        joint, trainer = JointModule({"a": first, "b": second}, share=[("a.embed", "b.embed")]), quiet_trainer(2)
        trainer.fit(joint, IDS, ckpt_path=path if epochs > 1 else None)
        trainer.save_checkpoint(path)
        if epochs == 1:
            saved = first.embed.full_tensor()
    assert torch.equal(first.embed.full_tensor(), torch.cat([saved, torch.full((4, 3), 0.5)]))


def test_tied_layers_and_shared_tables_grow_with_a_growable_table(ranks, tmp_path):
    ranks(2).run(grow_with_aliases, tmp_path / "old.ckpt")


def test_a_growable_table_loads_a_smaller_state_outside_a_run():
    (table := grown()).load_state_dict({"weight": start()})
    assert torch.equal(table.weight, torch.cat([start(), torch.full((11, 3), 0.5)]))
    assert not hasattr(to_plain(table), "growable")


def load_into_a_table_with_values(path):
    """First one with pretrained rows, then the same while it is sharded, outside a run and at the start of one."""
    model, found = Tiny(SharedEmbedding.from_pretrained(torch.ones(12, 3), freeze=False, growable=True)), []
    model.validation_step = lambda *_: None
    for source in (path, None, path):
        if source is None:
            model.embed.load_state_dict({"weight": torch.zeros(11, 3)})
        else:
            quiet_trainer(2).validate(model, IDS, ckpt_path=source, verbose=False)
        found.append(model.embed.full_tensor())
    return found


def test_rows_past_the_saved_ones_stay_as_they_are(ranks, tmp_path):
    ranks(2).run(first_day, 2, "sgd", True, path := tmp_path / "old.ckpt")
    saved, zero, one = torch.load(path)["state_dict"]["embed.weight"], torch.zeros(1, 3), torch.ones(1, 3)
    expected = [torch.cat(rows) for rows in ([saved, one, one], [zero] * 11 + [one], [saved, zero, one])]
    torch.testing.assert_close(ranks(2).run(load_into_a_table_with_values, path), [expected] * 2)
