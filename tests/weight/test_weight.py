"""Models that use `.weight` and `.grad` train as in one process, and what cannot work says so."""

import copy
import io
import pickle
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_sharedemb import EmbeddingCollection, JointModule, SharedEmbedding, to_plain
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.table import table as table_file
from lightning_sharedemb.transport import copies
from lightning_sharedemb.weight.views import matrix
from tests.support.models import IDS, Scored, Tiny, keyed, largest_copy, plain, rank, shared, split_ids, start, whole
from tests.support.scenario import assert_same, quiet_trainer
from tests.support.versions import needs_torchscript

FREE = (torch.arange(10) > 3).float()[:, None]


def plus(term):
    """A loss with an extra term."""
    return {"training_step": lambda self, ids, _: self.loss(ids) + term(self, self.embed.weight, ids)}


def manual(step):
    def training_step(self, ids, _):
        self.optimizers().zero_grad()
        step(self, self.embed.weight, ids)
        self.optimizers().step()

    return {"training_step": training_step, "manual": True}


def without_grad(hook, action):
    return {hook: torch.no_grad()(lambda self, *_: action(self, self.embed.weight))}


def tied(self, weight, ids):
    return F.cross_entropy(F.linear(self.embed(ids), weight), ids)


def patched_copies(self, weight, ids):
    some, rows = torch.tensor([2, 7]), self.head.weight.expand(2, 3)
    copies = [weight.index_fill(0, some, 0.5), weight.index_copy(0, some, rows), weight.index_add(0, some, rows)]
    copies += [weight.index_put((some,), rows), weight.detach().index_reduce(0, some, rows.detach(), "amax")]
    return sum(F.cross_entropy(self.embed(ids) @ each.T, ids) for each in copies)


def average_by_hand(self, weight):
    if dist.is_initialized():
        dist.all_reduce(weight.data)
        dist.broadcast(weight.data[2:4], 1, async_op=True).wait()
        weight.data /= dist.get_world_size()


def gradient_penalty(self, weight, ids):
    losses = [self.loss(one[None]) for one in ids]
    return (
        sum(torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum() for loss in losses) / len(ids) / 100
    )


def per_sample(self, weight, ids):
    score = torch.func.grad(lambda head, one: F.linear(self.embed(one), head).tanh().sum())
    return torch.func.vmap(score, in_dims=(None, 0))(self.head.weight.detach(), ids).square().mean()


def with_other_values(self, weight, ids):
    return torch.func.functional_call(self.embed, {"weight": 2 * weight}, (ids,)).square().mean()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def only_some_inputs(self, weight, ids):
    self.manual_backward(checkpoint(tied, self, weight, ids, use_reentrant=False), inputs=[weight])
    self.manual_backward(self.loss(ids), inputs=[self.head.weight])


def frozen_after_forward(self, weight, ids):
    loss = self.loss(ids)
    weight.requires_grad_(False)
    self.manual_backward(loss, retain_graph=True)
    weight.requires_grad_(True)
    self.manual_backward(2 * loss)


def assigned_by_each_rank(self, weight, ids):
    weight.grad, self.head.weight.grad = torch.autograd.grad(self.loss(ids), [weight, self.head.weight])


def plain_backward_then_edit(self, weight, ids):
    self.loss(ids).backward()
    weight.grad = weight.grad * FREE


def adversarial(self, weight, ids):
    """The fast gradient method: step along the gradient, take a second gradient there, and step back."""
    self.manual_backward(self.loss(ids))
    before = weight.data.clone()
    weight.data.add_(0.1 * weight.grad / weight.grad.to_dense().norm())
    self.manual_backward(self.loss(ids))
    weight.data = before


def in_a_collection(step, and_by_itself=True):
    """`step(self, weight, loss)`, for a loss that reads the table and another in one lookup."""

    def collect(self, stage):
        self.both = EmbeddingCollection([self.embed, shared() if isinstance(self.embed, SharedEmbedding) else plain()])

    def run(self, weight, ids):
        other = self.loss(ids) if and_by_itself else self.both(torch.stack([ids // 2, ids], 1)).square().mean()
        step(self, weight, self.both(torch.stack([ids, 9 - ids], 1)).prod(1).mean() + other)

    return manual(run) | {"setup": collect}


def hook_after_forward(self, weight, loss):
    with weight.register_hook(lambda grad: grad * FREE):
        self.manual_backward(loss)


def one_table_then_the_other(self, weight, loss):
    self.manual_backward(2 * loss, inputs=[weight], retain_graph=True)
    weight.requires_grad_(False)
    self.manual_backward(loss)
    weight.requires_grad_(True)


def zero_sparse_values(self, weight):
    weight.grad._values()[weight.grad._indices()[0] < 4] = 0


def keep_best(self):
    self.seen.append(copy.deepcopy(self.state_dict()))


def from_its_values(self):
    self.embed.weight.data.mul_(1 / self.embed.weight.detach().std())
    return torch.optim.SGD(self.parameters(), lr=float(self.embed.weight.detach().abs().max()) / 20)


ADAMW = {"configure_optimizers": lambda self: torch.optim.AdamW(self.parameters(), 0.05, eps=1e-4, weight_decay=0.1)}
IDIOMS = {
    "tied head": plus(tied),
    "tied head with AdamW": plus(tied) | ADAMW,
    "indexing with AdamW": plus(lambda self, weight, ids: weight[ids].square().mean()) | ADAMW,
    "a slice with AdamW": plus(lambda self, weight, ids: weight[:2].square().mean()) | ADAMW,
    "patched copies": plus(patched_copies),
    "l2": plus(lambda self, weight, ids: 0.1 * weight.norm()),
    "custom function": plus(lambda self, weight, ids: 0.1 * Square.apply(weight)),
    "gradient penalty": plus(gradient_penalty) | {"dense": True},
    "vmap": plus(per_sample),
    "functional_call": plus(with_other_values) | {"dense": True},
    "checkpointing": plus(lambda self, weight, ids: checkpoint(tied, self, weight, ids, use_reentrant=True)),
    "autocast": plus(lambda self, weight, ids: torch.autocast("cpu")(lambda: (weight @ FREE[3:6]).float().mean())()),
    "inputs": manual(only_some_inputs),
    "frozen after forward": manual(frozen_after_forward),
    "assigned gradient": manual(assigned_by_each_rank),
    "collection, late hook": in_a_collection(hook_after_forward, and_by_itself=False),
    "collection, inputs": in_a_collection(one_table_then_the_other),
    "collection, grad": in_a_collection(lambda _, w, loss: setattr(w, "grad", torch.autograd.grad(loss, w)[0])),
    "plain backward": manual(plain_backward_then_edit),
    "adversarial": manual(adversarial),
    "mask hook": {"on_fit_start": lambda self: self.embed.weight.register_hook(lambda grad: grad * FREE)},
    "watch on rank 0": {"on_fit_start": lambda self: rank() or self.embed.weight.register_hook(lambda grad: None)},
    "sparse values": without_grad("on_before_optimizer_step", zero_sparse_values),
    "edit while accumulating": without_grad("on_train_batch_end", lambda _, weight: weight.grad[2:6].mul_(0.5))
    | {"dense": True, "options": {"accumulate_grad_batches": 2}},
    "edit after each backward": without_grad("on_after_backward", lambda _, weight: weight.grad[2:6].mul_(0.5))
    | {"dense": True, "options": {"accumulate_grad_batches": 2}},
    "scale while accumulating": without_grad("on_train_batch_end", lambda _, weight: weight.grad.mul_(0.5))
    | {"options": {"accumulate_grad_batches": 2}},
    "edit and clip": without_grad("on_before_optimizer_step", lambda _, weight: weight.grad.add_(0.1 * weight))
    | {"dense": True, "options": {"gradient_clip_val": 0.2}},
    "init at the start": without_grad("on_train_start", lambda _, weight: nn.init.xavier_normal_(weight)),
    "averaged by hand": without_grad("on_train_epoch_end", average_by_hand),
    "rows into rows": without_grad(
        "on_train_batch_end", lambda _, w: torch.index_select(w.data[:5], 0, torch.tensor([3, 1]), out=w.data[8:])
    ),
    "padding row": without_grad("on_train_batch_end", lambda _, weight: weight.data[1].zero_()),
    "normalize": without_grad("on_train_batch_end", lambda _, w: setattr(w, "data", F.normalize(w.data))),
    "best weights": {"on_train_epoch_end": keep_best, "on_train_end": lambda self: self.load_state_dict(self.seen[0])},
    "during set-up": {"configure_optimizers": from_its_values},
}


def train(name, size, transport, make):
    hooks = dict(IDIOMS[name])
    is_dense, is_manual, options = hooks.pop("dense", False), hooks.pop("manual", False), hooks.pop("options", {})
    model = Tiny(make(sparse=not is_dense), **hooks)
    model.automatic_optimization = not is_manual
    strategy = {"transport": transport, "shard": ["*"]} if transport else "auto"
    trainer = quiet_trainer(size, strategy, max_epochs=2, **options)
    torch.manual_seed(0)
    trainer.fit(model, split_ids(size))
    return model.weights()


@pytest.mark.sweep
@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.parametrize("layout", [(2, "shared_memory", shared), (2, "collective", plain), (1, "auto", shared)])
def test_an_idiom_that_uses_the_weight_trains_as_in_one_process(ranks, name, layout):
    assert_same(ranks(layout[0]).run(train, name, *layout), ranks(1).run(train, name, 1, None, plain)[0])


def train_compiled(strategy):
    model, size = Tiny(plain(sparse=False)), 1 if strategy == "auto" else 2
    model.out = nn.Linear(3, 10, bias=False)
    model.out.weight = weight = model.embed.weight

    def loss(ids):
        return F.cross_entropy(model.out(model.embed(ids).tanh()), ids) + (weight[ids] @ weight.T).mean()

    model.loss = loss if strategy == "auto" else torch.compile(loss, backend="aot_eager")
    quiet_trainer(size, strategy).fit(model, split_ids(size))
    return model.weights()


def test_a_compiled_model_with_a_tied_head_trains_as_in_one_process(ranks):
    assert_same(ranks(2).run(train_compiled, {"shard": ["embed"]}), ranks(1).run(train_compiled, "auto")[0])


def in_a_run(action, embed=None, transport="auto"):
    """What `action(model)` gives at the start of training, on 2 ranks."""
    model = Tiny(embed, on_train_start=lambda self: self.seen.append(action(self)))
    quiet_trainer(2, {"transport": transport}).fit(model, IDS)
    return model.seen[0]


@torch.no_grad()
def row_wise_writes(model):
    weight, other = model.embed.weight, model.other.weight
    weight.mul_(0.9).add_(other, alpha=0.1)
    weight.data = 0.5 * weight.data + other.data * 0.5
    weight.div_(weight.norm(dim=1, keepdim=True))
    weight.copy_(F.normalize(weight - 0.1))
    weight.sub_(0.1 * weight.sign())
    weight[weight > 0.9] = 0.9
    weight.view(-1).clamp_(min=-0.5)
    weight[5:].renorm_(2, 0, 0.7)
    weight[torch.tensor([3, 400])] = 1
    torch._foreach_lerp_([other], [weight], 0.5)
    weight.add_(other[7].clone())
    nn.init.normal_(other[500:])


def write_to_large_tables(transport):
    torch.manual_seed(0)
    kind = SharedEmbedding if transport else nn.Embedding
    model = Tiny(on_train_start=row_wise_writes)
    model.embed, model.other = (
        kind.from_pretrained(values.clone(), freeze=False) for values in torch.randn(2, 1000, 3)
    )
    torch.manual_seed(0)
    with largest_copy() as sizes:
        quiet_trainer(2 if transport else 1, {"transport": transport} if transport else "auto").fit(model, IDS)
    return {"embed": whole(model.embed), "other": whole(model.other)}, sizes


def test_elementwise_and_row_wise_writes_read_no_other_ranks_rows(ranks, transport):
    results = ranks(2).run(write_to_large_tables, transport)
    assert_same([weights for weights, _ in results], ranks(1).run(write_to_large_tables, None)[0][0])
    for _, sizes in results:
        assert sizes["copied"] <= 500 and sizes["fetched"] <= 4


def read_after_write(model):
    weight = model.embed.weight.data
    with patched(matrix, BLOCK_ELEMENTS=4):
        doubled, norms = weight * 2, weight.norm(dim=1, keepdim=True)
        weight.div_(norms)
        return doubled.clone(), norms.clone()


def test_a_result_keeps_the_values_from_before_a_write(ranks, transport):
    for found in ranks(2).run(in_a_run, read_after_write, None, transport):
        torch.testing.assert_close(found, (2 * start(), start().norm(dim=1, keepdim=True)))


def changed_between_forward_and_backward(model):
    loss = (model.head.weight @ model.embed.weight.T).sum()
    model.embed.weight.detach().add_(0)
    loss.backward()


REFUSED = {
    "a leaf Variable": lambda weight: weight.add_(1),
    "Make the write in `torch.no_grad()`": lambda weight: weight[2].zero_(),
    "read-only": lambda weight: weight.data.numpy().fill(0),
    "would change a copy": lambda weight: weight.data.view(torch.int32).zero_(),
    "no memory to lend": lambda weight: torch.from_dlpack(weight.data),
    "would change the shape": lambda weight: setattr(weight, "data", torch.ones(11, 3)),
    "`resize_` would change the shape": lambda weight: weight.data.resize_(5, 3),
    "`rand` would change the shape": lambda weight: torch.rand(5, 3, out=weight.data),
    "`t_` would change the shape": torch.no_grad()(lambda weight: weight.t_()),
    "incompatible tensor type": lambda weight: setattr(torch.ones(10, 3), "data", weight.data),
    "The ranks make different writes": lambda weight: weight.data.index_fill_(0, torch.tensor([rank()]), 0),
    "from element 3": lambda weight: weight.data[rank()].zero_(),
    "id 10 in 'embed'": lambda weight: weight.data.index_fill_(0, torch.tensor([1, 10]), 0),
    "give both the same parameter": lambda weight: setattr(torch.ones(10, 3), "data", weight),
    "can only be read": lambda weight: weight.untyped_storage().fill_(0),
    "Cannot access data pointer": lambda weight: torch.empty(0).set_(weight.untyped_storage()).zero_(),
}


def try_refused(model):
    messages = []
    for action in REFUSED.values():
        with pytest.raises((RuntimeError, ValueError, BufferError, IndexError)) as caught:
            action(model.embed.weight)
        messages.append(str(caught.value))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        changed_between_forward_and_backward(model)
    return messages, model.embed.full_tensor()


def test_a_write_that_cannot_take_effect_raises_and_changes_nothing(ranks):
    for messages, table in ranks(2).run(in_a_run, try_refused):
        assert all(fragment in message for fragment, message in zip(REFUSED, messages)), messages
        assert torch.equal(table, start())


def write_on_rank_0(model):
    if rank() == 0:
        model.embed.weight.data.zero_()


def step_in_backward(model):
    model.embed.weight.register_post_accumulate_grad_hook(lambda weight: weight.data.sub_(weight.grad) is None or None)


def test_writes_that_the_ranks_cannot_agree_on_are_errors(ranks):
    ranks(2).fails(RuntimeError, ["out of step", "a write to the rows of 'embed'"], in_a_run, write_on_rank_0)
    ranks(2).fails(RuntimeError, ["during backward", "`sub_`"], in_a_run, step_in_backward)


def write_own_values(model):
    weight, own = model.embed.weight.data, torch.full((10, 3), 2.0).index_fill(0, torch.tensor([6]), 2 + rank())
    with patched(matrix, BLOCK_ELEMENTS=16):
        for write in (
            lambda: weight.copy_(own),
            lambda: weight.mul_(2 + rank()),
            lambda: weight.add_(weight[rank()]),
            lambda: weight.index_copy_(0, torch.tensor([6]), own[6:7]),
            lambda: weight.copy_(weight * own + 1),
        ):
            with pytest.raises(RuntimeError, match=r"(?s)different writes.*seed_everything"):
                write()
    unchanged = model.embed.full_tensor()
    torch.manual_seed(rank())
    nn.init.trunc_normal_(model.embed.weight, a=-0.5, b=0.5)
    return unchanged, model.embed.full_tensor()


def test_values_that_differ_between_ranks_are_refused_unless_they_are_a_random_fill(ranks):
    for unchanged, drawn in ranks(2).run(in_a_run, write_own_values):
        assert torch.equal(unchanged, start()) and drawn.abs().max() <= 0.5


def copy_own_values_during_set_up():
    def configure_optimizers(self):
        self.embed.weight.data.copy_(start() + rank())
        return torch.optim.SGD(self.parameters(), lr=0)

    quiet_trainer(2).fit(model := Tiny(configure_optimizers=configure_optimizers), IDS)
    return model.embed.full_tensor()


def test_during_set_up_the_values_of_the_first_rank_count(ranks):
    assert all(torch.equal(rows, start()) for rows in ranks(2).run(copy_own_values_during_set_up))


def copy_gradients(sparse):
    copies = (torch.tensor, partial(torch.as_tensor, dtype=torch.float64), torch.ones(1).new_tensor)

    def record(self):
        self.seen.append(copies[self.global_step % 3](self.embed.weight.grad).to_dense())

    model = Tiny(shared(sparse=sparse), on_after_backward=record)
    quiet_trainer(2).fit(model, IDS)
    return model.seen


@pytest.mark.parametrize("sparse", [True, False])
def test_the_constructors_of_tensors_copy_a_gradient(ranks, sparse):
    model, expected = Tiny(plain(sparse=False)), []
    optimizer = model.configure_optimizers()
    for ids in IDS:
        optimizer.zero_grad()
        model.loss(ids).backward()
        expected.append(model.embed.weight.grad.clone())
        optimizer.step()
    for found in ranks(2).run(copy_gradients, sparse):
        torch.testing.assert_close(found, expected, check_dtype=False)


def take_placed_norms(hook, placement, **options):
    def record(self, *_):
        self.seen.append(float(self.embed.weight.grad.norm()))

    words = shared()
    joint = JointModule({"a": Tiny(words, **{hook: record}), "b": Tiny(words)})
    quiet_trainer(2, {"placement": placement}, **options).fit(joint, IDS)
    return joint["a"].seen


def test_under_placement_the_norm_of_a_gradient_is_current_or_refused(ranks):
    split, run = {"a": [0], "b": [1]}, ranks(2).run
    expected = run(take_placed_norms, "on_after_backward", None)[0]
    assert run(take_placed_norms, "on_after_backward", split)[0] == pytest.approx(expected)
    fails = partial(ranks(2).fails, RuntimeError, "cannot take or clip the norm", take_placed_norms)
    fails("on_train_batch_end", split, accumulate_grad_batches=2)
    fails("on_train_batch_end", split, gradient_clip_val=0.01)


def placed(hook, in_callback):
    def act(model, *_):
        weight = model.embed.weight
        if hook == "on_train_batch_end":
            weight.data.clamp_(min=0)
        else:
            weight.grad = weight.grad * FREE

    words = shared()
    models = {"a": Tiny(words, **{} if in_callback else {hook: act}), "b": Tiny(words)}
    callbacks = [LambdaCallback(**{hook: lambda *_: act(models["a"])})] if in_callback else []
    trainer = quiet_trainer(2, {"placement": {"a": [0], "b": [1]}}, callbacks=callbacks)
    trainer.fit(JointModule(models), IDS)
    return words.full_tensor()


def test_under_placement_a_trainer_callback_writes_and_a_models_hook_is_told_so(ranks):
    for hook in ("on_train_batch_end", "on_before_optimizer_step"):
        ranks(2).fails(RuntimeError, ["`placement`", "Trainer callback"], placed, hook, False)
    assert ranks(2).run(placed, "on_train_batch_end", True)[0].min() == 0
    trained = ranks(2).run(placed, "on_before_optimizer_step", True)[0]
    assert torch.equal(trained[:4], start()[:4]) and (trained[4:] != start()[4:]).all()


@contextmanager
def little_memory():
    """Room for one whole table of 120 bytes, and not for one on each of two ranks."""
    with patched(copies, _UNCHECKED_BYTES=0, available_bytes=lambda device: 200):
        yield


def read_too_much(model):
    messages, weight = [], model.embed.weight
    with little_memory():
        for read in (lambda: torch.ones(1, 3) @ weight.T, weight.clone, model.embed.full_tensor):
            with pytest.raises(MemoryError) as caught:
                read()
            messages.append(str(caught.value))
        assert torch.equal(weight[:5], start()[:5])
    return messages, model.embed.full_tensor()


def test_a_whole_copy_must_fit_for_all_ranks_of_the_host(ranks):
    for (product, clone, full), table in ranks(2).run(in_a_run, read_too_much, None, "collective"):
        assert "`mm` needs 10 x 3" in product and "`clone`" in clone and "full_tensor()" in full
        assert "120 B on each of the host's 2 ranks" in full and "`weight[ids]`, which keep the gradient" in product
        assert "full_tensor" not in product and torch.equal(table, start())


def warnings_of(name):
    with patched(table_file, _LARGE_READ_BYTES=100), warnings.catch_warnings(record=True, action="always") as caught:
        train(name, 2, "auto", shared)
    return [str(warning.message) for warning in caught if "in training" in str(warning.message)]


def test_a_large_read_in_training_warns_once(ranks):
    (message,), of_second_rank = ranks(2).run(warnings_of, "tied head")
    assert not of_second_rank
    assert "reads 120 B of 'embed'" in message and "weight[ids]" in message
    assert ranks(2).run(warnings_of, "indexing with AdamW") == [[], []]


def views_from_the_run(make):
    model = Tiny(make(), on_train_start=lambda self: self.seen.extend([self.state_dict(), self.embed.weight.data[4]]))
    quiet_trainer(2).fit(model, IDS)
    state, row = model.seen
    row.zero_()
    return state["embed.weight"].clone(), whole(model.embed)


@pytest.mark.parametrize("make", [shared, plain])
def test_views_follow_the_weight_through_training_and_beyond_the_run(ranks, make):
    for viewed, table in ranks(2).run(views_from_the_run, make):
        assert torch.equal(viewed, table) and not table[4].any() and not torch.equal(table[5], start()[5])


def copies_on_rank_0(transport):
    model = Scored(shared())
    model.out = nn.Linear(3, 10, bias=False)
    model.out.weight = model.embed.weight
    trainer, copies = quiet_trainer(2, {"transport": transport}), []
    trainer.fit(model, IDS)
    if rank() == 0:
        torch.save(model.state_dict(), file := io.BytesIO())
        copies = [torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(model.state_dict())]
        copies += [
            copy.deepcopy(model).state_dict(),
            pickle.loads(pickle.dumps(model.embed)).state_dict(prefix="embed."),
        ]
        assert all(state["embed.weight"].data_ptr() == state["out.weight"].data_ptr() for state in copies[:3])
    trainer.strategy.barrier()
    return [state["embed.weight"] for state in copies], model.embed.full_tensor()


def test_one_rank_alone_can_copy_and_save_a_sharded_model(ranks, transport):
    copies, table = ranks(2).run(copies_on_rank_0, transport)[0]
    assert len(copies) == 4 and all(type(each) is torch.Tensor and torch.equal(each, table) for each in copies)


def assign_own_rows():
    def assign(self, optimizer):
        self.embed.weight.grad = torch.tensor(self.embed.local_rows).float()[:, None].repeat(1, 3)

    model = Tiny(shared(sparse=False), on_before_optimizer_step=assign)
    quiet_trainer(2, max_steps=1).fit(model, IDS)


def test_a_gradient_with_the_shape_of_the_shard_is_refused(ranks):
    ranks(2).fails(RuntimeError, "Assign a tensor with a row for each id", assign_own_rows)


def copy_with_gradients(model):
    model.embed.weight.copy_(torch.zeros(10, 3))


def test_a_copy_into_the_weight_needs_no_grad_as_in_torch(ranks):
    ranks(2).fails(RuntimeError, "torch.no_grad", in_a_run, copy_with_gradients)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        copy_with_gradients(Tiny(SharedEmbedding(10, 3)))


def trace(model):
    with pytest.raises(RuntimeError, match="to_plain"):
        torch.jit.trace(model.embed, torch.tensor([1]))
    return torch.jit.trace(to_plain(model.embed), torch.tensor([1]))(torch.tensor([2, 3]))


@needs_torchscript
def test_torchscript_points_to_to_plain(ranks):
    assert torch.equal(ranks(2).run(in_a_run, trace)[0], start()[2:4])
    with pytest.raises(TypeError, match="to_plain"):
        torch.jit.script(nn.Sequential(shared()))


def test_quantizing_points_to_publish():
    for table in (shared(), keyed()):
        with pytest.warns(UserWarning, match="publish"):
            table.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig


def test_to_plain_keeps_other_references_to_init_and_optimizer():
    model = Tiny(SharedEmbedding(10, 3, init=nn.init.zeros_, optimizer=partial(torch.optim.SGD, lr=0.1)))
    model.recipe = [model.embed.init, model.embed.optimizer]
    init, optimizer = to_plain(model).recipe
    assert init is nn.init.zeros_ and optimizer.keywords == {"lr": 0.1} and model.embed.init is init
