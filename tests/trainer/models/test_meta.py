"""A model that is built on the meta device gets its values at set-up, and its sharded tables are never whole."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from lightning_sharedemb import JointModule, SharedEmbedding
from tests.support.models import IDS, Tiny, largest_copy, split_ids
from tests.support.ranks import Ranks
from tests.support.scenario import assert_same, quiet_trainer
from tests.support.versions import needs_lightning_2_6


class Xavier(nn.Embedding):
    def reset_parameters(self):
        nn.init.xavier_uniform_(self.weight)


class Net(L.LightningModule):
    def __init__(self, tied):
        super().__init__()
        self.out = nn.Linear(4, 1001 if tied else 10)
        self.words = nn.Embedding(1001, 4, padding_idx=1, sparse=True)
        self.items = Xavier(900, 4)
        self.small = nn.Embedding(10, 4)
        self.norm = nn.LayerNorm(4)
        if tied:
            self.out.weight = self.words.weight
        self.items.weight.register_hook(lambda grad: 0.5 * grad)

    def training_step(self, ids, _):
        return F.cross_entropy(self.out(self.norm(self.words(ids) + self.items(ids) + self.small(ids))), ids)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.1)


def values_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def build(tied, on_meta):
    with torch.device("meta" if on_meta else "cpu"):
        model = Net(tied)
    torch.manual_seed(0)
    if not on_meta:
        if tied:  # the embedding alone draws the tied weight
            nn.init.uniform_(model.out.bias, -0.5, 0.5)
        for layer in list(model.children())[tied:]:
            layer.reset_parameters()
    return model


def fit(size, transport, tied=False, averaged=False, path=None):
    model = build(tied, on_meta=bool(transport))
    strategy = {"transport": transport, "shard": ["words", "items"]} if transport else "auto"
    with largest_copy() as sizes:
        for _ in range(2):
            callbacks = [L.pytorch.callbacks.EMAWeightAveraging(decay=0.5)] if averaged else []
            trainer = quiet_trainer(size, strategy, callbacks=callbacks)
            trainer.fit(model, split_ids(size))
    if path:
        trainer.save_checkpoint(path)
    return values_of(model), sizes, type(model.words.weight) is nn.Parameter


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options", [{}, {"tied": True}, pytest.param({"averaged": True}, marks=needs_lightning_2_6)], ids=str
)
@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "shared_memory"), (2, "collective")])
def test_a_model_on_meta_trains_as_one_that_was_built_in_memory(ranks, size, transport, options):
    results = ranks(size).run(fit, size, transport, **options)
    assert_same([values for values, *_ in results], ranks(1).run(fit, 1, None, **options)[0][0])
    for _, sizes, is_whole in results:
        assert is_whole == (size == 1) and (size == 1 or "tied" in options or sizes["copied"] <= 501)


def resume(path):
    model = build(False, on_meta=True)
    quiet_trainer(2, {"shard": ["*"]}).fit(model, IDS, ckpt_path=path)
    return values_of(model)


def test_a_checkpoint_fills_a_model_on_meta(ranks, tmp_path):
    saved, *_ = ranks(2).run(fit, 2, "auto", path=tmp_path / "meta.ckpt")[0]
    assert_same(ranks(2).run(resume, tmp_path / "meta.ckpt"), saved)


def fit_forked():
    model = build(False, on_meta=True)
    quiet_trainer(2, {"start_method": "fork", "shard": ["*"]}).fit(model, IDS)
    return values_of(model)


def fit_in_memory():
    model = build(False, on_meta=False)
    quiet_trainer(1, "auto").fit(model, IDS)
    return values_of(model)


def test_the_parent_of_a_fork_gets_the_trained_values_of_a_model_on_meta():
    with Ranks(1) as parent:
        assert_same(parent.run(fit_forked), parent.run(fit_in_memory)[0])


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.scale = nn.Parameter(torch.ones(1))


def fit_with(make):
    model = Tiny()
    with torch.device("meta"):
        model.layer = make()
    quiet_trainer(2).fit(model, IDS)
    return model.layer.full_tensor()


def bare_parameters():
    return nn.ParameterList([torch.ones(2)])


def shared_table():
    return SharedEmbedding(5, 2, init=nn.init.ones_)


def test_a_layer_on_meta_must_set_all_its_values(ranks):
    ranks(2).fails(ValueError, ["'layer'", "ParameterList has no reset_parameters"], fit_with, bare_parameters)
    ranks(2).fails(ValueError, ["'layer'", "without values"], fit_with, Scaled)
    assert ranks(2).run(fit_with, shared_table)[0].tolist() == [[1, 1]] * 5


class Indexed(nn.Linear):
    """Its reset_parameters sets the first `length` values of a buffer. Among 256 bytes, one equals any mark."""

    def __init__(self, dtype, length):
        self.length = 0
        super().__init__(3, 1)
        self.length = length
        self.register_buffer("order", torch.zeros(256, dtype=dtype), persistent=False)

    def reset_parameters(self):
        super().reset_parameters()
        if self.length:
            self.order.data[: self.length] = torch.arange(self.length)


class Unset(nn.Embedding):
    def reset_parameters(self):
        pass


def first_values(make, size=1, **hooks):
    model = Tiny(**hooks)
    with torch.device("meta"):
        model.layer = make()
    torch.manual_seed(0)
    quiet_trainer(size).fit(model, IDS)
    return {
        name: value.detach().clone() for name, value in (*model.layer.named_parameters(), *model.layer.named_buffers())
    }


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.complex64], ids=str)
def test_a_buffer_of_any_dtype_on_meta_must_be_set_whole(dtype):
    for length in (0, 255):
        with pytest.raises(ValueError, match=r"'layer'.* leaves its 'order' without values"):
            first_values(partial(Indexed, dtype, length))
    torch.manual_seed(0)
    expected = values_of(nn.Linear(3, 1)) | {"order": torch.arange(256).to(dtype)}
    assert_same([first_values(partial(Indexed, dtype, 256))], expected, 0)


def test_a_sharded_table_on_meta_must_be_set(ranks):
    ranks(2).fails(ValueError, "'weight' without values", first_values, partial(Unset, 5, 2, sparse=True), 2)


class Small(nn.Sequential):
    """It initialises its children in its constructor."""

    def __init__(self):
        super().__init__(nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 4))
        self.shrink()

    def shrink(self):
        for layer in self:
            nn.init.normal_(layer.weight, std=0.01)


class SmallWithReset(Small):
    reset_parameters = Small.shrink


def nested():
    return nn.ModuleList([SmallWithReset(), nn.MultiheadAttention(4, 2), nn.BatchNorm1d(2), nn.LSTM(2, 2)])


def test_a_layer_on_meta_initialises_its_children_as_its_constructor_does():
    torch.manual_seed(0)
    expected = dict(nested().state_dict())
    assert_same([first_values(nested)], expected, 0)


def test_an_initialisation_that_is_lost_on_meta_must_be_repeated():
    with pytest.raises(ValueError, match=r"weight of 'layer\.0' was initialised on the meta device.*reset_parameters"):
        first_values(Small)
    with pytest.raises(ValueError, match=r"weight of 'layer\.1' was initialised on the meta device"):
        first_values(Small, on_fit_start=lambda self: nn.init.normal_(self.layer[0].weight))
    assert first_values(Small, on_fit_start=lambda self: self.layer.shrink())["1.weight"].abs().max() < 0.05


def initialised_table():
    table = nn.Embedding(5, 2, sparse=True)
    nn.init.ones_(table.weight)
    return table


def repeat_for_the_table(self):
    self.layer.weight.data.fill_(1)


@pytest.mark.parametrize("size", [1, 2])
def test_a_sharded_tables_lost_initialisation_must_be_repeated(ranks, size):
    ranks(size).fails(ValueError, "was initialised on the meta device", first_values, initialised_table, size)
    for values in ranks(size).run(first_values, initialised_table, size, on_fit_start=repeat_for_the_table):
        assert values["weight"].tolist() == [[1, 1]] * 5


def with_a_constant_on_meta(**hooks):
    model = Tiny(**hooks)
    with torch.device("meta"):
        model.norm = nn.LayerNorm(3)
        nn.init.constant_(model.norm.weight, 0.5)
    return model


def test_an_on_fit_start_that_does_something_else_does_not_pass_for_a_repeated_initialisation():
    for root in (
        with_a_constant_on_meta(on_fit_start=lambda self: None),
        JointModule({"a": with_a_constant_on_meta(), "b": Tiny()}),
    ):
        with pytest.raises(ValueError, match=r"weight of '(a\.)?norm' was initialised on the meta device"):
            quiet_trainer().fit(root, IDS)


def test_an_evaluation_does_not_run_without_an_initialisation_that_only_a_fit_repeats():
    model = with_a_constant_on_meta(on_fit_start=halve_the_norm, test_step=lambda *_: None)
    with pytest.raises(ValueError, match="was initialised on the meta device"):
        quiet_trainer().test(model, IDS)


def halve_the_norm(self):
    nn.init.constant_(self.norm.weight, 0.5)


def fit_placed(repeats):
    def repeat(self):
        nn.init.ones_(self.norm.weight)  # the values that it has already

    joint = JointModule(
        {"a": Tiny(), "b": with_a_constant_on_meta(on_fit_start=repeat if repeats else lambda self: None)}
    )
    quiet_trainer(2, {"placement": {"a": [0], "b": [1]}}).fit(joint, IDS)


def test_a_placed_model_repeats_its_initialisation_on_its_own_ranks(ranks):
    ranks(2).run(fit_placed, True)
    ranks(2).fails(ValueError, "was initialised on the meta device", fit_placed, False)


@needs_lightning_2_6
def test_a_checkpoint_stands_for_a_lost_initialisation_also_with_an_average(tmp_path):
    trainer = quiet_trainer(callbacks=[L.pytorch.callbacks.EMAWeightAveraging()])
    trainer.fit(with_a_constant_on_meta(on_fit_start=halve_the_norm), IDS)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    trainer = quiet_trainer(callbacks=[L.pytorch.callbacks.EMAWeightAveraging()], max_epochs=2)
    trainer.fit(model := with_a_constant_on_meta(), IDS, ckpt_path=tmp_path / "a.ckpt")
    assert model.norm.weight.tolist() == [0.5] * 3


TRANSFORMERS = {
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": {"intermediate_size": 8},
    "LlamaForCausalLM": {"intermediate_size": 8, "pad_token_id": 3},
    "T5ForConditionalGeneration": {"d_kv": 4, "d_ff": 32, "num_decoder_layers": 1},
}


def transformer(name):
    kind = getattr(transformers, name)
    sizes = {"vocab_size": 1001, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(kind.config_class(**sizes, **TRANSFORMERS[name], max_position_embeddings=16))


def transformer_from_meta(name, size):
    """Its first values, and the most rows of a table that were copied to get them."""
    model = Tiny(nn.Embedding(10, 3))
    with torch.device("meta"):
        model.net = transformer(name)
    table = model.net.get_input_embeddings()
    path = next(path for path, layer in model.named_modules() if layer is table)
    torch.manual_seed(0)
    with largest_copy() as sizes:
        quiet_trainer(size, {"shard": [path]}).fit(model, IDS)
    assert size == 1 or type(table.weight) is not nn.Parameter
    return values_of(model.net) | dict(model.net.named_buffers()), sizes["copied"]


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer_on_meta_gets_its_own_initialisation(ranks, name):
    values, _ = transformer_from_meta(name, 1)
    torch.manual_seed(0)
    built = transformer(name)
    assert values.keys() == values_of(built).keys() | dict(built.named_buffers()).keys()
    for key, expected in built.named_buffers():
        assert torch.equal(values[key], expected), key
    for key, expected in values_of(built).items():
        assert torch.equal(values[key] == 0, expected == 0), key
        assert float(values[key].norm()) == pytest.approx(float(expected.norm()), rel=0.3), key
    for sharded, copied in ranks(2).run(transformer_from_meta, name, 2):
        assert_same([sharded], values, 0)
        assert copied <= 501
