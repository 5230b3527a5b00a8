"""A model whose other layers are under FSDP, with a Trainer and with Fabric."""

import lightning as L
import pytest
import torch
import transformers
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from lightning_sharedemb import JointModule, load_published, publish, to_plain
from lightning_sharedemb.weight.weight import TableWeight
from tests.support.loops import OneProcess, compare, launched
from tests.support.models import IDS, Tiny, keyed, plain, rank, same_everywhere, shared, split_ids
from tests.support.scenario import MAKERS, Loader, assert_same, quiet_trainer

TEXTS = torch.randint(11, (4, 6, 5), generator=torch.Generator().manual_seed(0))


def mesh(*shape):
    names = ("copies", "shards") if len(shape) == 2 else None
    return init_device_mesh("cpu", shape or (torch.distributed.get_world_size(),), mesh_dim_names=names)


def whole(model):
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).clone()
        for name, each in model.state_dict().items()
    }


class Gpt(L.LightningModule):
    def __init__(self, fsdp=None):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 11, "n_embd": 10, "n_layer": 2, "n_head": 2, "n_positions": 5}
        self.net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).double().eval()  # without dropout
        self.fsdp = fsdp

    def configure_model(self):
        if self.fsdp and not isinstance(self.net.transformer.h[0], FSDPModule):
            for block in self.net.transformer.h:
                fully_shard(block, mesh=mesh())
            if self.fsdp == "all":
                fully_shard(self.net, mesh=mesh(), ignored_params={self.net.transformer.wte.weight})

    def forward(self, texts):
        logits = self.net(input_ids=texts[:, :-1]).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), texts[:, 1:].flatten())

    def training_step(self, texts, _):
        return self(texts[self.global_rank :: self.trainer.world_size])

    def validation_step(self, texts, _):
        self(texts)

    def on_train_end(self):
        assert isinstance(self.net.lm_head.weight, TableWeight)

    def configure_optimizers(self):
        return MAKERS["adamw"](self.parameters())


def by_hand(epochs):
    model = Gpt()
    optimizer = model.configure_optimizers()
    for pair in TEXTS.split(2) * epochs:
        for texts in pair:
            (model(texts) / 2).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
    return whole(model)


def with_a_trainer(size, transport, fsdp, epochs, path):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "max_epochs": epochs}
    trainer, model = quiet_trainer(size, {"transport": transport, "shard": ["*.wte"]}, **options), Gpt(fsdp)
    trainer.validate(model, Loader(*TEXTS), verbose=False)
    torch.no_grad()(model)(TEXTS[0])  # It leaves whole copies in the place of some parameters.
    trainer.fit(model, Loader(*TEXTS), Loader(TEXTS[0]), ckpt_path=path if epochs > 1 else None)
    trainer.save_checkpoint(path)
    assert_same([whole(Gpt.load_from_checkpoint(path, fsdp=fsdp))], whole(model), 0)
    return whole(model)


def with_fabric(size, transport, fsdp, epochs, path):
    fabric, model = launched(size, transport, {"shard": ["*.wte"]}), Gpt(fsdp)
    model.configure_model()
    model, optimizer = fabric.setup(model, model.configure_optimizers())
    model.on_train_end()
    if epochs > 1:
        fabric.load(path, {"state_dict": model, "optimizer": optimizer})
    for pair in TEXTS.split(2):
        for number, texts in enumerate(pair):
            with fabric.no_backward_sync(model, number == 0):
                fabric.backward(model(texts[fabric.global_rank :: size]) / 2)
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()
        optimizer.zero_grad()
    fabric.save(path, {"state_dict": model, "optimizer": optimizer})
    return whole(model)


@pytest.mark.sweep
@pytest.mark.parametrize("train", [with_a_trainer, with_fabric])
def test_gpt_2_equals_one_process_and_resumes_on_other_ranks_and_without_fsdp(ranks, transport, tmp_path, train):
    layouts = [(2, "blocks"), (3, "all"), (2, None), (1, "blocks"), (2, "all")]
    for epochs, (size, fsdp) in enumerate(layouts, 1):
        results = ranks(size).run(train, size, transport, fsdp, epochs, tmp_path / "a.ckpt")
        assert_same([*results, torch.load(tmp_path / "a.ckpt", weights_only=True)["state_dict"]], by_hand(epochs), 1e-9)


def stack(fabric, shape=()):
    table = fabric.table(shared)
    torch.manual_seed(0)
    model = nn.Sequential(table, nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3), nn.Linear(3, 1))
    if not isinstance(fabric, OneProcess):
        for layer in (model[1], model[4]):
            fully_shard(layer, mesh=mesh(*shape))
    return model


def clipped(fabric, optimizer, options, clip, shape=()):
    model = stack(fabric, shape)
    model, optimizer = fabric.setup(model, MAKERS[optimizer](model.parameters(), **options))
    for step, ids in enumerate(IDS):
        loss = fabric.loss(model, ids)
        if step == 2 and hasattr(fabric.strategy.precision, "scaler"):  # It reaches only the last rank's shard.
            hook = model.module[1].weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor(4), torch.inf))
            fabric.backward(loss)
            hook.remove()
        else:
            fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, **clip, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
    return whole(model)


@pytest.mark.parametrize(
    ("optimizer", "options", "clip"),
    [
        ("adam", {"foreach": True}, {"max_norm": 0.1, "norm_type": torch.inf}),
        ("adamw", {"fused": True}, {"max_norm": 0.1, "norm_type": 1}),
        ("adagrad", {}, {"clip_val": 0.05}),
        ("rowwise", {}, {"max_norm": 0.1}),
    ],
)
def test_each_kind_of_optimizer_and_of_clipping_takes_a_mix_of_parameters(ranks, optimizer, options, clip):
    compare(ranks, "auto", clipped, optimizer, options, clip)


def test_the_copies_of_hybrid_sharding_count_once_in_the_norm(ranks):
    compare(ranks, "auto", clipped, "sgd", {}, {"max_norm": 0.1}, (2, 2), size=4)


def test_an_overflow_in_one_ranks_shard_skips_the_step_on_all(ranks):
    plugin = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64.0))
    compare(ranks, "auto", clipped, "sgd", {}, {"clip_val": 0.5}, plugins=[plugin], tolerance=1e-3)


def resumed(fabric, path, how):
    """A forward pass between backward and the step leaves whole copies, which that step does not change."""
    for epoch in range(2):
        model = stack(fabric)
        state = {"model": model, "optimizer": MAKERS["adam"](model.parameters())}
        if epoch and how == "before":
            fabric.load(path, state)
        model, optimizer = fabric.setup(*state.values())
        if epoch and how == "by hand":
            saved = fabric.load(path)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        for ids in IDS:
            optimizer.zero_grad()
            fabric.backward(fabric.loss(model, ids))
            torch.no_grad()(model)(ids)
            optimizer.step()
        fabric.save(path, {"model": model, "optimizer": optimizer})
    return whole(model)


@pytest.mark.parametrize("how", ["before", "by hand"])
def test_a_loop_may_load_before_the_set_up_or_by_hand(ranks, tmp_path, how):
    compare(ranks, "auto", resumed, tmp_path / "a.pt", how)


def loop_goes_wrong(how, path):
    fabric = launched()
    model = stack(fabric)
    if how == "tensor parallel":
        parallelize_module(model[3], mesh(), ColwiseParallel())
    if how == "hybrid":
        nn.init.constant_(model[3].bias, rank())
        fully_shard(model[3], mesh=mesh(2, 1))
    model = fabric.setup(model)
    if how == "copies":
        torch.no_grad()(model)(IDS.batches[0])
    optimizer = fabric.setup_optimizers(MAKERS["sgd"](model.parameters()))
    fabric.backward(fabric.loss(model, IDS.batches[0]))
    if how == "torch's clipping":
        nn.utils.clip_grad_norm_([model.module[0].weight, model.module[1].weight], 0.1)
    optimizer.step()
    try:
        model.module[1].bias.detach().to_local().fill_(torch.nan if rank() else 0)
        raise KeyError
    except KeyError:
        fabric.save(path, {"model": model})


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("tensor parallel", ValueError, "no tensor parallelism"),
        ("hybrid", ValueError, "Call `seed_everything`"),
        ("copies", ValueError, "Build it before the first one"),
        ("torch's clipping", TypeError, "Use `fabric.clip_gradients`"),
        ("rescue", RuntimeError, "with NaN in a weight"),
    ],
)
def test_what_a_loop_with_fsdp_gets_wrong_raises_on_every_rank(ranks, tmp_path, how, kind, message):
    ranks(2).fails(kind, message, loop_goes_wrong, how, tmp_path / "a.pt")


def shard_head(self):
    fully_shard(self.head, mesh=mesh(), reshard_after_forward=True)


def joint(transport, placement):
    first, second = Tiny(configure_model=shard_head), Tiny()
    second.embed, second.head = first.embed, first.head
    models = JointModule({"a": first, "b": second}, loss_weights={"a": 0.5, "b": 0.5})
    quiet_trainer(2, {"transport": transport, "placement": placement}).fit(models, split_ids(2))
    return {"embed": first.embed.full_tensor(), "head": first.head.weight.full_tensor().detach()}


def test_models_may_share_a_layer_under_fsdp_but_not_under_placement(ranks, transport):
    assert_same(ranks(2).run(joint, transport, None), same_everywhere())
    ranks(2).fails(ValueError, "Leave out `placement`", joint, transport, {"a": [0], "b": [1]})


def uneven_lookups(transport, folder):
    def loss(self, ids):
        for _ in range(rank()):
            self.embed(ids)
        return Tiny.loss(self, ids)

    model = Tiny(configure_model=shard_head, loss=loss)
    quiet_trainer(2, {"transport": transport}).fit(model, split_ids(2))
    publish(model, folder)
    with pytest.raises(TypeError, match="to_plain cannot copy layers that are under FSDP"):
        to_plain(model)


def test_ranks_answer_lookups_while_they_wait_for_fsdp_and_publish_its_layers_whole(ranks, transport, tmp_path):
    ranks(2).run(uneven_lookups, transport, tmp_path)
    assert_same([load_published(Tiny(), tmp_path).weights()], same_everywhere())


def go_wrong(how):
    def configure_model(self):
        if how == "meta":
            self.head.to("meta")
        self.other = nn.Linear(3, 1)
        layers = {"table": [self.embed], "keyed": [self.embed]}.get(how, [self.head, self.other])
        for layer in layers:
            fully_shard(layer, mesh=mesh(2, 1)["shards"] if how == "mesh" else mesh())

    def loss(self, ids):
        if how == "error" and rank():
            raise RuntimeError("only here")
        return (self.other if how == "layers" and rank() else self.head)(self.embed(ids)).sum()

    model = Tiny(keyed() if how == "keyed" else shared(), configure_model=configure_model, loss=loss)
    quiet_trainer(2).fit(model, Loader(*IDS.batches[: 1 + rank() * (how == "batches")]))


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("table", ValueError, "`ignored_params={table.weight}`"),
        ("keyed", RuntimeError, "`ignored_params={table.weight}`"),
        ("meta", ValueError, "give that layer memory with `to_empty`"),
        ("mesh", ValueError, "Use a mesh of all ranks"),
        ("error", RuntimeError, "only here"),
        ("layers", RuntimeError, "rank 1 is at FSDP's gathering of 'other.weight'"),
        ("batches", RuntimeError, "give all ranks the same number"),
    ],
)
def test_what_fsdp_would_get_wrong_or_wait_for_raises_on_every_rank(ranks, how, kind, message):
    ranks(2).fails(kind, message, go_wrong, how)


def averaged():
    swa = L.pytorch.callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=1)
    quiet_trainer(2, callbacks=[swa], max_epochs=2).fit(Tiny(configure_model=shard_head), IDS)


def test_weight_averaging_is_refused(ranks):
    ranks(2).fails(ValueError, "cannot average layers that are under FSDP", averaged)


def test_a_plain_embedding_under_fsdp_is_left_to_it(ranks):
    assert_same(ranks(2).run(embedding_under_fsdp), same_everywhere())


def embedding_under_fsdp():
    model = Tiny(plain(sparse=False), configure_model=lambda self: fully_shard(self.embed, mesh=mesh()))
    quiet_trainer(2).fit(model, split_ids(2))
    return {"embed": model.embed.weight.full_tensor().detach(), "head": model.head.weight.detach()}
