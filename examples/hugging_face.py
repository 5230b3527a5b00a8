"""Fine-tune two Hugging Face models on one sharded word table, and save both with `save_pretrained`.

One is a language model, whose output layer is tied to the table. The other tells which file a line comes from.
With `--new-tokens`, the vocabulary grows, and peft trains only the new rows and adapters of the language model.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import disable_possible_user_warnings
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from lightning_sharedemb import JointModule, SharedEmbedding, SharedEmbeddingStrategy

Line = tuple[str, int]  # its text, and the number of its file
INPUTS = "input_ids", "attention_mask"


class Task(L.LightningModule):
    """A Hugging Face model, with its loss as `forward`."""

    def __init__(self, net: PreTrainedModel, lr: float) -> None:
        super().__init__()
        self.net, self.lr, self.score = net.train(), lr, MeanMetric()

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=self.lr)


class Language(Task):
    def __init__(self, net: PreTrainedModel, lr: float, tokenizer: Any) -> None:
        super().__init__(net, lr)
        self.tokenizer = tokenizer

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        words, inputs = self.net.get_input_embeddings(), {name: batch[name] for name in INPUTS}
        if not isinstance(words, SharedEmbedding):  # peft has wrapped it, and lays its new rows over the table
            return self.net(**inputs, labels=batch["tokens"]).loss
        hidden = self.net.base_model(**inputs).last_hidden_state
        return words.cross_entropy(hidden[:, :-1], batch["tokens"][:, 1:])

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        prompt = {name: batch[name][:1, : min(3, int(batch["attention_mask"][0].sum()))] for name in INPUTS}
        (ids,) = self.net.generate(**prompt, max_new_tokens=12, pad_token_id=self.tokenizer.pad_token_id)
        self.print(f"Step {self.global_step}: {self.tokenizer.decode(ids)!r}")

    def test_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        if predicted := batch["attention_mask"][:, 1:].sum():
            self.score.update(self(batch), predicted)
        self.log("score", self.score)


class Classifier(Task):
    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.net(**{name: batch[name] for name in INPUTS}, labels=batch["files"]).loss

    def test_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self.score.update(self.net(**{name: batch[name] for name in INPUTS}).logits.argmax(1) == batch["files"])
        self.log("score", self.score)


@torch.no_grad()
def share_words(net: PreTrainedModel) -> None:
    """Give a language model a `SharedEmbedding`, whose `cross_entropy` can stand for its head."""
    ids = torch.arange(4)[None]
    logits = net(ids).logits
    words = SharedEmbedding.from_pretrained(net.get_input_embeddings().weight, freeze=False)
    net.set_input_embeddings(words)
    net.tie_weights()
    hidden = net.base_model(ids).last_hidden_state
    if hidden.shape[-1] != words.embedding_dim or not torch.allclose(hidden @ words.weight.T, logits, atol=1e-3):
        raise ValueError("This model's logits are no plain product with its word table. Use one such as GPT-2.")


def with_adapters(net: PreTrainedModel, new_ids: list[int]) -> Any:
    import peft

    return peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=new_ids))


def collate(tokenizer: Any, lines: list[Line]) -> dict[str, Tensor]:
    texts, files = zip(*lines)
    batch = tokenizer(list(texts), padding=True, truncation=True, max_length=64, return_tensors="pt")
    tokens = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return {**batch, "tokens": tokens, "files": torch.tensor(files)}


def read_lines(path: Path, encoding: str) -> list[str]:
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}). Name its encoding with --encoding.") from None
    if "\0" in text:
        raise ValueError(f"{path} is not {encoding} text. Unpack it, or name its encoding with --encoding.")
    return [line.strip() for line in text.split("\n") if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, such as distilbert/distilgpt2, or a folder")
    parser.add_argument("files", type=Path, nargs="+", help="two or more, one for each class, with a text on each line")
    parser.add_argument("--output", type=Path, required=True, help="gets the folders `language` and `classifier`")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the files (default: UTF-8)")
    parser.add_argument("--ranks", type=int, default=2, help="processes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="of 8 lines on each rank (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=5e-5, help="(default: %(default)s)")
    parser.add_argument("--new-tokens", nargs="+", default=[], metavar="TOKEN", help="to add and train, with peft")
    args = parser.parse_args()
    if len(args.files) < 2 or min(args.ranks, args.steps) < 1:
        parser.error("Give two files or more. --ranks and --steps must be 1 or more.")
    L.seed_everything(0, verbose=False)
    disable_possible_user_warnings()
    try:
        texts = [read_lines(path, args.encoding) for path in args.files]
        if short := [path for path, some in zip(args.files, texts) if len(some) < 10 * args.ranks]:
            raise ValueError(f"{short[0]} has too few lines to train and test on. Give it {10 * args.ranks} or more.")
        tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        language = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        if known := [token for token in args.new_tokens if token in tokenizer.get_vocab()]:
            raise ValueError(f"The vocabulary has {known[0]!r} already. Leave it out of --new-tokens.")
        tokenizer.add_tokens(args.new_tokens)
        if len(tokenizer) > language.config.vocab_size:
            language.resize_token_embeddings(len(tokenizer))
        share_words(language)
        if args.new_tokens:
            language = with_adapters(language, sorted(set(tokenizer.convert_tokens_to_ids(args.new_tokens))))
        classes = {number: path.name for number, path in enumerate(args.files)}
        classifier = AutoModelForSequenceClassification.from_pretrained(
            args.model, id2label=classes, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
        )
        args.output.mkdir(parents=True, exist_ok=True)
    except (OSError, LookupError, ValueError, ImportError) as error:
        parser.error(str(error))

    classifier.set_input_embeddings(language.get_input_embeddings())
    classifier.config.vocab_size = language.config.vocab_size
    tasks = {"language": Language(language, args.lr, tokenizer), "classifier": Classifier(classifier, args.lr)}

    devices = max(n for n in range(1, (torch.cuda.device_count() or 1) + 1) if args.ranks % n == 0)
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=devices,
        strategy=SharedEmbeddingStrategy(processes_per_device=args.ranks // devices),
        max_steps=args.steps,
        val_check_interval=max(1, args.steps // 2),
        check_val_every_n_epoch=None,
        limit_val_batches=1,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        logger=False,
    )
    held_out = [min(len(some) // 10, 200) for some in texts]
    train = [(text, number) for number, some in enumerate(texts) for text in some[held_out[number] :]]
    test = [(text, number) for number, some in enumerate(texts) for text in some[: held_out[number]]]
    loader, joint = partial(DataLoader, batch_size=8, collate_fn=partial(collate, tokenizer)), JointModule(tasks)
    (before,) = trainer.test(joint, loader(test), verbose=False)
    trainer.fit(joint, loader(train, shuffle=True), {"language": loader(test)})
    (after,) = trainer.test(joint, loader(test), verbose=False)

    if args.new_tokens:  # Merging writes to the table, so every rank does it.
        language = language.merge_and_unload()
        classifier.set_input_embeddings(language.get_input_embeddings())
    if trainer.is_global_zero:
        for name, net in (("language", language), ("classifier", classifier)):
            net.save_pretrained(args.output / name)
            tokenizer.save_pretrained(args.output / name)
        print(f"\nSaved in {args.output}. On {len(test)} held-out lines, before and after:")
        print(
            f"loss_before={before['language/score']:.3f} loss={after['language/score']:.3f}",
            f"accuracy_before={before['classifier/score']:.3f} accuracy={after['classifier/score']:.3f}",
        )


if __name__ == "__main__":
    main()
