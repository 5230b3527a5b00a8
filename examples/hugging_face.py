"""Fine-tune two Hugging Face models on one sharded word table, and save both with `save_pretrained`.

One is a language model, whose output layer is tied to the table. The other tells which file a line comes from.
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

from lightning_sharedemb import JointModule, SharedEmbeddingStrategy

Line = tuple[str, int]  # its text, and the number of its file


class Task(L.LightningModule):
    """An unchanged Hugging Face model. `labels` names the part of a batch that it predicts."""

    def __init__(self, net: PreTrainedModel, labels: str, lr: float) -> None:
        super().__init__()
        self.net, self.labels, self.lr, self.score = net.train(), labels, lr, MeanMetric()

    def forward(self, batch: dict[str, Tensor]) -> Any:
        return self.net(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch[self.labels])

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self(batch).loss

    def test_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        output = self(batch)
        if self.labels == "files":
            self.score.update(output.logits.argmax(1) == batch["files"])
        elif predicted := batch["attention_mask"][:, 1:].sum():
            self.score.update(output.loss, predicted)
        self.log("score", self.score)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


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
        classes = {number: path.name for number, path in enumerate(args.files)}
        classifier = AutoModelForSequenceClassification.from_pretrained(
            args.model, id2label=classes, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
        )
        args.output.mkdir(parents=True, exist_ok=True)
    except (OSError, LookupError, ValueError) as error:
        parser.error(str(error))

    words = language.get_input_embeddings()
    classifier.set_input_embeddings(words)
    path = next(name for name, module in language.named_modules() if module is words)
    tasks = {"language": Task(language, "tokens", args.lr), "classifier": Task(classifier, "files", args.lr)}

    devices = max(n for n in range(1, (torch.cuda.device_count() or 1) + 1) if args.ranks % n == 0)
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=devices,
        # A tied table is sharded only if it is named.
        strategy=SharedEmbeddingStrategy(shard=[f"language.net.{path}"], processes_per_device=args.ranks // devices),
        max_steps=args.steps,
        enable_checkpointing=False,
        logger=False,
    )
    held_out = [min(len(some) // 10, 200) for some in texts]
    train = [(text, number) for number, some in enumerate(texts) for text in some[held_out[number] :]]
    test = [(text, number) for number, some in enumerate(texts) for text in some[: held_out[number]]]
    loader, joint = partial(DataLoader, batch_size=8, collate_fn=partial(collate, tokenizer)), JointModule(tasks)
    (before,) = trainer.test(joint, loader(test), verbose=False)
    trainer.fit(joint, loader(train, shuffle=True))
    (after,) = trainer.test(joint, loader(test), verbose=False)

    if trainer.is_global_zero:
        for name, task in tasks.items():
            task.net.save_pretrained(args.output / name)
            tokenizer.save_pretrained(args.output / name)
        print(f"\nSaved in {args.output}. On {len(test)} held-out lines, before and after:")
        print(
            f"loss_before={before['language/score']:.3f} loss={after['language/score']:.3f}",
            f"accuracy_before={before['classifier/score']:.3f} accuracy={after['classifier/score']:.3f}",
        )


if __name__ == "__main__":
    main()
