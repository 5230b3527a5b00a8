"""Hugging Face models with a tied head, in tiny configurations. Nothing is downloaded."""

from itertools import product

import lightning as L
import peft
import pytest
import torch
import transformers
from torch import nn

from lightning_sharedemb import SharedEmbedding
from tests.support.models import split_ids
from tests.support.scenario import assert_same, quiet_trainer

SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
MODELS = {
    "GPT2LMHeadModel": ("*.wte", {}),
    "BertForMaskedLM": ("*.word_embeddings", {"intermediate_size": 8}),
    "T5ForConditionalGeneration": ("*.shared", {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1}),
    "BartForConditionalGeneration": ("*", BART),
}


class Tuning(L.LightningModule):
    def __init__(self, name, folder):
        super().__init__()
        kind, self.folder = getattr(transformers, name), folder
        torch.manual_seed(0)
        config = kind.config_class(**SIZES, **MODELS[name][1], decoder_start_token_id=0)
        self.net = kind(config).double().eval()  # without dropout

    def training_step(self, ids, _):
        ids = torch.stack([ids, 9 - ids, ids // 2], 1)
        return self.net(input_ids=ids, labels=ids).loss

    def on_train_end(self):
        self.was_sharded = any(type(each) is not nn.Parameter for each in self.parameters())
        if self.global_rank == 0:
            self.net.save_pretrained(self.folder)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)


def state_of(net):
    return {name: value.clone() for name, value in net.state_dict().items()}


def fit(name, transport, folder):
    model, size = Tuning(name, folder), 2 if transport else 1
    strategy = {"transport": transport, "shard": [MODELS[name][0]]} if transport else "auto"
    quiet_trainer(size, strategy).fit(model, split_ids(size))
    assert model.was_sharded == bool(transport)
    return state_of(model.net)


@pytest.mark.parametrize("name", MODELS)
def test_a_tied_model_trains_and_saves_itself_during_the_run(ranks, transport, tmp_path, name):
    expected = ranks(1).run(fit, name, None, tmp_path / "one")[0]
    assert_same(ranks(2).run(fit, name, transport, tmp_path / "two"), expected, 1e-7)
    loaded = getattr(transformers, name).from_pretrained(tmp_path / "two")
    assert_same([state_of(loaded)], expected, 1e-7)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight


def resize_after_a_run(size, folder):
    model = Tuning("GPT2LMHeadModel", folder)
    if size > 1:
        values = model.net.get_input_embeddings().weight
        model.net.set_input_embeddings(SharedEmbedding.from_pretrained(values, freeze=False, sparse=False))
        model.net.tie_weights()
    for vocabulary in (14, 12):
        quiet_trainer(size, {} if size > 1 else "auto").fit(model, split_ids(size))
        torch.manual_seed(0)
        model.net.resize_token_embeddings(vocabulary)
    return state_of(model.net)


def test_a_table_that_stayed_sharded_can_be_resized(ranks, tmp_path):
    assert_same(ranks(2).run(resize_after_a_run, 2, tmp_path), ranks(1).run(resize_after_a_run, 1, tmp_path)[0], 1e-7)


ADAPTERS = {
    "lora": {"target_modules": ["c_attn"]},
    "lora on the table": {"target_modules": ["wte"]},
    "modules_to_save": {"target_modules": ["c_attn"], "modules_to_save": ["wte"], "ensure_weight_tying": True},
    "the head to save": {"target_modules": ["c_attn"], "modules_to_save": ["lm_head"]},
    "trainable tokens": {"target_modules": ["c_attn"], "trainable_token_indices": [1, 8]},
}


def adapt_and_merge(transport, folder):
    """The logits after training, merging and loading, for a plain table and for one that stays sharded."""
    size, ids, logits = 2 if transport else 1, torch.arange(10)[None], {}
    for number, (name, is_kept) in enumerate(product(ADAPTERS, (False, True))):
        model = Tuning("GPT2LMHeadModel", folder / f"adapter{number}")
        if is_kept and transport:
            values = model.net.get_input_embeddings().weight
            model.net.set_input_embeddings(SharedEmbedding.from_pretrained(values, freeze=False))
            model.net.tie_weights()
        torch.manual_seed(0)
        model.net = peft.get_peft_model(model.net, peft.LoraConfig(task_type="CAUSAL_LM", **ADAPTERS[name]))
        trainer = quiet_trainer(size, {"transport": transport, "shard": ["*wte*"]} if transport else "auto")
        trainer.fit(model, split_ids(size))
        assert model.was_sharded == bool(transport)
        with torch.no_grad():
            found = [model.net(ids).logits, (merged := model.net.merge_and_unload())(ids).logits]
            if trainer.is_global_zero:
                merged.save_pretrained(folder / f"merged{number}")
            trainer.strategy.barrier()
            found.append(transformers.GPT2LMHeadModel.from_pretrained(folder / f"merged{number}")(ids).logits)
        logits[f"{name}, {is_kept}"] = torch.stack(found)
    return logits


def test_peft_trains_merges_and_saves_a_tied_model_as_in_one_process(ranks, tmp_path):
    (expected,) = ranks(1).run(adapt_and_merge, None, tmp_path / "one")
    for transport in ("shared_memory", "collective"):
        assert_same(ranks(2).run(adapt_and_merge, transport, tmp_path / transport), expected, 1e-7)
