"""Random programs of reads, writes and gradient edits give the same on a sharded weight as on a plain one."""

import copy
import io
import pickle
import random
from contextlib import suppress
from functools import cache
from itertools import product

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_sharedemb import EmbeddingCollection, SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.table import full_gradient
from lightning_sharedemb.weight.views import matrix
from tests.support.scenario import Loader, quiet_trainer
from tests.support.sweeps import SOAK, covering, draws

ROWS, WIDTH = 53, 4
LAYOUTS = [(3, "shared_memory", 64), (2, "collective", 64), (1, "auto", 64), (2, "shared_memory", 1 << 20)]

# `w` is the weight and `u` that of a second table. `v` and `kept` hold on to something while the program goes on.
VIEWS = [
    *("w.data", "w.detach()", "emb.state_dict()['weight']", "w.data.T", "w.data[i]", "w.data[-1]", "w.data[3:40:3]"),
    *("w.data[:, 1:3]", "w.data[:, 2]", "w.data.view(-1)", "w.data.view(-1)[5:90]", "w.data.view(-1, 2, 2)"),
    *("w.data.narrow(0, 20, 30)", "w.data.chunk(3)[1]", "w.data.unbind(1)[0]", "w.data.diagonal()", "w.data[None]"),
    *("w.data[i, 1]", "w.data.T[1:, 10:]", "w.data.reshape(2, -1)", "w.data[5:5]", "u.data", "w.data.unfold(0, 2, 2)"),
]
RESULTS = [
    *("w.data * 2", "w.data.clone()", "F.normalize(w.data)", "w.data.norm(dim=1, keepdim=True)", "w.data.sum(1)"),
    *("0.9 * w.data + 0.1 * u.data", "w.data.float()", "w.data * column", "w.data - row", "w.data.softmax(1)"),
    *("torch.where(w.data > 0, w.data, u.data)", "w.data.renorm(2, 0, 1.0)", "w.data[ids]", "w.data[:, 0] * 3"),
    *("w.data + x", "w.data.mean(0)", "copy.deepcopy(w).data", "w.to(torch.float32)", "(w.data * 2).add_(1).T"),
    *("w.data.T * 2", "w.data.norm(dim=1).clamp_(min=2).unsqueeze_(1)", "w.data.cumsum(0)", "w.data.max(1).values"),
]
READS = [
    *(
        "w[ids]",
        "w[-ids]",
        "w[ids.view(2, 3)]",
        "w[ids.tolist()]",
        "w[ids.cpu().numpy()]",
        "w[mask]",
        "w[ids, 1:]",
        "w[i]",
    ),
    *("w[4:30:5]", "w[-2]", "w[ids[0]]", "w[ids, ids % 4]", "w[:, 1]", "w[..., :2]", "w[2:9, 1]", "w.T[:, ids]"),
    *(
        "w.index_select(0, ids)",
        "torch.index_select(w, dim=0, index=ids)",
        "w.index_select(1, ids % 4)",
        "w[ids.int()]",
    ),
    *("row @ w.T", "F.linear(x[:3], w)", "w.norm()", "w.square().sum(1)", "torch.cat([w, x])", "w.view(-1, 2)[ids]"),
    *("torch.einsum('ij,kj->ik', w, u)", "F.normalize(w)[ids]", "w.cdouble().real", "w.clone()", "w.t() @ u"),
    *("emb(ids)", "F.embedding(ids, w * 2)", "F.embedding_bag(ids.view(2, 3), w, sparse=emb.sparse)", "w.mean()"),
    *("torch.stack([w, u]).mean(0)", "w.gather(0, ids.view(-1, 1))", "torch.cdist(x[:2], w)", "w.contiguous()[i]"),
    *("both({'w': ids, 'u': ids})['w']", "both(ids.view(3, 2))", "w.expand(2, -1, -1)[1, ids]", "w.split(20)[1]"),
]
WRONG_LOOKS = ["w[ids + 100]", "w[100]", "w.data[ids - 100]", "w + x[:5]"]
WRONG_WRITES = ["w.add_(x[:5])", "w.copy_(x[:16])", "w[ids + 100] = 0", "w.add_(1j)", "w.mul_(x[:, :3])"]
LOOKS = [
    *(
        "w.detach().numpy().copy()",
        "w.tolist()",
        "float(w.data[i, 0])",
        "saved(w)",
        "saved(emb.state_dict())['weight']",
    ),
    *("pickle.loads(pickle.dumps(w.data[3:9]))", "torch.equal(w, u)", "torch.equal(w, w.data)", "torch.equal(x, w)"),
    *("np.array(w.data[i])", "torch.zeros_like(w)", "w.new_ones(2)", "x.type_as(w)", "list(w.data[:3])", "len(w)"),
    *("(w.is_contiguous(), w.T.shape, w.numel())", "w.data.view(torch.int64)[i].double() / 1e18"),
    *("F.embedding(ids, w.data, 3)", "F.embedding_bag(ids.view(2, 3), w.data, padding_idx=int(ids[0]))", "v", "kept"),
    *("v.sum()", "v * 2", "copy.deepcopy(v)", "saved(v)", "x.clone().copy_(w)", "w[ids]", "w[i]", "torch.tensor(v)"),
    *WRONG_LOOKS,
    "torch._foreach_norm([w, u])",
]
WRITES = [
    *("w.mul_(0.9)", "w.data.clamp_(-1, 1)", "w.add_(u, alpha=0.1)", "w.lerp_(u, 0.3)", "w.copy_(x)", "w.copy_(row)"),
    *("w[ids] = x[:6]", "w[ids] += 1", "w[i] = 0", "w.data[i].zero_()", "w[3:20:2] = row", "w[mask] = 0.5", "w[:] = x"),
    *("w[w > 1] = 1", "w[mask] *= 2", "w[:, 0] = column[:, 0]", "w[ids, ids % 4] = 0.25", "w.data = x.clone()"),
    *("w.data = F.normalize(w.data)", "w.data *= 0.5", "w.div_(w.norm(dim=1, keepdim=True) + 1)", "w.sub_(0.1 * w)"),
    *("w.copy_(0.9 * w + 0.1 * u)", "u.copy_(w)", "w.renorm_(2, 0, 1.0)", "w.renorm_(2, 1, 3.0)", "w.sub_(w.mean(0))"),
    *("w.index_add_(0, ids, x[:6])", "w.index_fill_(0, ids, 1)", "w.index_copy_(0, ids, x[:6])", "w.mul_(column)"),
    *("w.index_put_((ids // 9,), row, accumulate=True)", "w.masked_fill_(mask[:, None], 0)", "w.copy_(w.flip(0))"),
    *("w[:20] = w[20:40]", "w[1] = w[2] + w[3]", "w.sub_(w[0].clone())", "w.scatter_(0, ids.view(-1, 1), 2.0)"),
    *("nn.init.normal_(w)", "nn.init.xavier_uniform_(w)", "nn.init.trunc_normal_(w)", "nn.init.orthogonal_(w)"),
    *("nn.init.constant_(w[2:], 0.1)", "w.data[5:].uniform_()", "w.data[:, :2].normal_()", "w.view(-1).uniform_()"),
    *("w.add_(torch.randn_like(w))", "torch.clamp(w, min=-0.5, out=w)", "torch.add(x, u, out=w.data)", "w.abs_()"),
    *("torch._foreach_lerp_([w, u], [x, x], 0.1)", "torch._foreach_mul_([w.data], 0.8)", "w.T.tanh_()", "w.triu_()"),
    *("torch._foreach_addcdiv_([w], torch._foreach_sub([u], [w]), [x.abs() + 1], [0.5])", "w.addcmul_(u, x)"),
    *("emb.load_state_dict({'weight': x})", "w.data, u.data, v = u.data, w.data, x", "w.addmm_(x, x[:4], alpha=0.1)"),
    *("v.mul_(0.5)", "v.zero_()", "v += 1", "v.copy_(v.flip(0))", "v[0] = 2", "w.copy_(v + 1)", "w.add_(v * 0.1)"),
    *WRONG_WRITES,
    "kept = v * 3",
]
GRADIENT_LOOKS = [
    *("w.grad.to_dense()", "w.grad.is_sparse", "w.grad.shape", "w.grad.to_dense().norm()", "w.grad.sum().to_dense()"),
    *("(w.grad * 2).to_dense()", "w.grad.detach().clone().to_dense()", "w.grad.coalesce().indices()", "w.grad[i]"),
    *(
        "w.grad.coalesce().values().norm()",
        "w.grad.abs().max()",
        "w.grad.norm(dim=1)",
        "copy.deepcopy(w.grad).to_dense()",
    ),
]
GRADIENT_EDITS = [
    *(
        "w.grad.mul_(0.5)",
        "w.grad /= 3",
        "w.grad.data.neg_()",
        "w.grad.zero_()",
        "w.grad = None",
        "w.grad = w.grad * 2",
    ),
    *(
        "w.grad = x.clone()",
        "w.grad = x.to_sparse(1) if emb.sparse else x",
        "w.grad[ids] = 0",
        "w.grad[mask, :] = 0",
        "w.grad.add_(x)",
    ),
    *("w.grad.clamp_(-0.01, 0.02)", "w.grad.clamp_(min=0.01)", "w.grad.mul_(column)", "w.grad[i].zero_()"),
    *("w.grad._values()[w.grad._indices()[0] < 20] = 0", "u.grad = w.grad.clone()", "w.grad.add_(w.data, alpha=0.1)"),
    *("w.grad.to_dense().is_sparse or w.grad.is_sparse or nn.utils.clip_grad_norm_([w], 0.1)", "w.grad[:, 1] = 1"),
    *("w.data.add_(w.grad, alpha=-0.1)", "w.grad = w.grad.coalesce()", "w.grad.div_(row.abs() + 1)"),
]
HOOKS = [
    *("hooks.append(w.register_hook(lambda g: g * factors))", "hooks.append(u.register_hook(lambda g: None))"),
    *("hooks.append(w.register_post_accumulate_grad_hook(halve))", "hooks and hooks.pop().remove()"),
]
ANY_USE = {
    "hold": (2, VIEWS + RESULTS),
    "look": (4, LOOKS + VIEWS + RESULTS),
    "write": (6, WRITES),
    "backward": (4, READS),
    "accumulate": (1, READS),
    "differentiate": (1, READS),
    "gradient look": (1, GRADIENT_LOOKS),
    "gradient edit": (3, GRADIENT_EDITS),
    "hook": (1, HOOKS),
    "step": (2, [""]),
}

# Most of READS make the gradient dense. Here it often stays sparse, or is dense on some ranks only, and `g` holds it.
LOOKUPS = [
    *["emb(ids)"] * 5,
    *("both(ids.view(3, 2))", "F.embedding(ids, u, sparse=emb.sparse)"),
    "emb.cross_entropy(x[:6], ids) if hasattr(emb, 'cross_entropy') else F.cross_entropy(x[:6] @ w.T, ids)",
]
HOLDS = [
    *["g = w.grad"] * 2,
    "w.grad = g = x.clone()",
    "w.grad = g = x.to_sparse(1) if emb.sparse else x",
]
GRADIENT_USES = {
    "backward": (3, [*LOOKUPS, "w[4:30:5] if i % 2 else emb(ids)"]),
    "accumulate": (4, LOOKUPS),
    "gradient look": (3, [*GRADIENT_LOOKS, *["w.grad.is_sparse", "w.grad.layout is torch.strided"] * 3]),
    # Whether `coalesce` returns the tensor itself, and so `g`, is up to how its entries happen to be stored.
    "gradient edit": (2, [code for code in GRADIENT_EDITS if "coalesce" not in code] + ["w.grad.zero_()"] * 3),
    "gradient hold": (2, HOLDS),
    "gradient edit through g": (3, ["g.mul_(0.5)", "g.zero_()", "g.data.neg_()"]),
    "hook": (0.5, HOOKS[2:]),
    "step": (3, [""]),
}


def draw_program(seed, kinds=ANY_USE):
    draw = random.Random(seed)
    chosen = draw.choices(list(kinds), [weight for weight, _ in kinds.values()], k=40)
    return [(kind, draw.choice(kinds[kind][1]), draw.randrange(1 << 30)) for kind in chosen]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def halve(weight):
    weight.grad.mul_(0.5)


def values(seed):
    return torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def settled(value):
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, list | tuple):
        return [settled(part) for part in value]
    return value.detach().clone().as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value


class Side:
    """One process's tables, or a rank's. Rank r's loss comes from the seed plus r."""

    def __init__(self, make, sparse, ranks, device):
        self.emb, self.other = (
            make.from_pretrained(values(n), freeze=False, padding_idx=3, sparse=sparse) for n in (0, 1)
        )
        self.both, self.ranks = EmbeddingCollection({"w": self.emb, "u": self.other}), ranks
        self.names = {**globals(), "F": F, "copy": copy, "pickle": pickle, "g": None}
        self.names |= {"emb": self.emb, "both": self.both, "w": self.emb.weight, "u": self.other.weight}
        self.names |= {"v": values(2).to(device), "kept": None, "hooks": [], "factors": values(3)[:, :1].to(device)}
        self.device = device

    def inputs(self, seed):
        torch.manual_seed(seed)
        x, ids = values(seed).to(self.device), torch.randperm(ROWS)[:6].to(self.device)
        self.names |= {"x": x, "row": x[7].clone(), "column": x[:, :1].clone(), "mask": x[:, 1] > 0, "ids": ids}
        self.names["i"] = int(ids[1])

    def loss(self, code, seed):
        self.inputs(seed)
        read = eval(code, self.names)
        return (read.tanh() * torch.randn(read.shape, dtype=read.dtype).to(self.device)).sum()

    def run(self, kind, code, seed, optimizer, backward):
        if kind in ("backward", "accumulate"):
            losses = [self.loss(code, seed + rank) for rank in self.ranks]
            return backward(sum(losses) / len(losses), kind == "accumulate")
        if kind == "differentiate":
            return torch.autograd.grad(self.loss(code, seed), self.names["w"])[0].to_dense()
        if kind == "step":
            optimizer.step()
            return optimizer.zero_grad(set_to_none=seed % 3 > 0)
        self.inputs(seed)
        with torch.inference_mode() if kind == "look" and seed % 3 == 0 else torch.no_grad():
            if kind.endswith("look"):
                return settled(eval(code, self.names))
            return exec(f"v = {code}" if kind == "hold" else code, self.names)

    def state(self):
        return settled([self.emb.weight, self.other.weight])


class Lockstep(L.LightningModule):
    """Runs a program on its sharded tables and on plain ones, and records where the two part."""

    def __init__(self, seed, size, program, device):
        super().__init__()
        self.automatic_optimization, self.seed, self.program, self.faults = False, seed, program, []
        self.ours = Side(SharedEmbedding if seed % 4 < 2 else nn.Embedding, seed % 2 == 0, None, device)
        self.theirs = Side(nn.Embedding, seed % 2 == 0, range(size), device)
        self.theirs.both.to(device)
        self.both = self.ours.both

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def backward_on_ranks(self, loss, accumulates):
        with self.optimizers().toggle_model(sync_grad=not accumulates):
            self.manual_backward(loss)

    def training_step(self, batch, batch_idx):
        self.ours.ranks, done = [self.global_rank], []
        optimizer = torch.optim.SGD(self.theirs.both.parameters(), lr=0.1)
        for step in self.program:
            done.append(step[:2])
            if self.is_refused(*step[:2]):
                continue
            try:
                expected = self.theirs.run(*step, optimizer, lambda loss, _: loss.backward())
            except Exception as error:
                expected = error
            if isinstance(expected, Exception) and step[0].startswith("gradient"):
                continue  # torch has few operators for a sparse gradient
            try:
                found = self.ours.run(*step, self.optimizers(), self.backward_on_ranks)
            except Exception as error:
                found = error
            try:
                if isinstance(expected, Exception) or isinstance(found, Exception):
                    assert isinstance(found, Exception) == isinstance(expected, Exception), (
                        f"{found!r:.200}, {expected!r:.200}"
                    )
                else:
                    torch.testing.assert_close(found, expected, equal_nan=True)
                torch.testing.assert_close(self.ours.state(), self.theirs.state(), equal_nan=True)
            except AssertionError as error:
                self.faults.append(f"seed {self.seed}: {error}\nafter {done[-12:]}")
            if self.trainer.strategy.reduce_boolean_decision(bool(self.faults), all=False):
                return

    def is_refused(self, kind, code):
        """A hook would not see a gradient that is with the owners, and one that was replaced may lack a part."""
        if kind.endswith("through g"):
            return self.theirs.names["g"] is not self.theirs.emb.weight.grad
        has_gradient = any(weight.grad is not None for weight in self.theirs.both.parameters())
        return "post_accumulate" in code and has_gradient


def fault_of(program, seed, block, strategy, **options):
    trainer = quiet_trainer(strategy={**strategy, "shard": ["*"]}, **options)
    model = Lockstep(seed, trainer.num_nodes * trainer.strategy.num_processes, program, trainer.strategy.root_device)
    with patched(matrix, BLOCK_ELEMENTS=block), patched(full_gradient, _ELEMENTS_IN_FLIGHT=block):
        trainer.fit(model, Loader(0))
    return "".join(model.faults)


def seeds_of(layout, count):
    first = layout[0] * 100_000 + layout[2]
    return range(first, first + count)


@cache
def sample():
    """A few of the seeds. Together they run every line of code above, and each kind of table on each layout."""
    cases = {
        seed: {(layout, seed % 4), *(code for _, code, _ in draw_program(seed))}
        for layout in LAYOUTS
        for seed in seeds_of(layout, 200)
    }
    return covering(cases)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(map(str, layout)))
def test_a_program_gives_what_it_gives_on_a_plain_weight(ranks, layout):
    size, transport, block = layout
    for seed in [seed for seed in seeds_of(layout, 2000) if SOAK or seed in sample()]:
        assert not "".join(
            ranks(size).run(fault_of, draw_program(seed), seed, block, {"transport": transport}, devices=size)
        )


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=lambda layout: "-".join(map(str, layout)))
def test_a_gradient_that_accumulates_or_is_held_gives_what_a_plain_one_gives(ranks, layout):
    size, transport, block = layout
    for seed in seeds_of(layout, draws(5, 400)):
        program = draw_program(seed, GRADIENT_USES)
        assert not "".join(ranks(size).run(fault_of, program, seed, block, {"transport": transport}, devices=size))


def test_every_line_that_is_not_meant_to_be_wrong_runs_on_a_plain_weight():
    """A line that fails on both sides would count as the same result."""
    idle = {code for kinds in (ANY_USE, GRADIENT_USES) for _, codes in kinds.values() for code in codes}
    for seed, kinds in product(range(150), (ANY_USE, GRADIENT_USES)):
        side = Side(nn.Embedding, seed % 2 == 0, [0], "cpu")
        optimizer = torch.optim.SGD(side.both.parameters(), lr=0.1)
        for step in draw_program(seed, kinds):
            with suppress(Exception):
                if step[1] in idle or step[0] in ("backward", "gradient hold", "step"):
                    side.run(*step, optimizer, lambda loss, _: loss.backward())
                    idle.discard(step[1])
    assert idle == {*WRONG_LOOKS, *WRONG_WRITES}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["accumulate", "backward"])
@pytest.mark.parametrize("read", ["w[4:30:5]", "emb(ids)"])
def test_an_assigned_sparse_gradient_takes_the_layout_of_what_is_added_to_it(ranks, transport, kind, read):
    look = "gradient look", "w.grad.is_sparse", 0
    program = [("gradient edit", "w.grad = x.to_sparse(1)", 1), look, (kind, read, 2), look, ("step", "", 1)]
    for seed in range(4):
        assert not "".join(ranks(2).run(fault_of, program, seed, 64, {"transport": transport}, devices=2))
