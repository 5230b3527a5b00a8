"""Time reading and writing vector files, side by side with gensim or the safetensors library.

Our reading is ``scan`` and then ``chunks`` into a table, as ``from_vectors`` does it. Each time is the best of
``--repeats`` runs, with the two libraries taking turns.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from gensim.models import KeyedVectors
from safetensors.torch import load_file, save_file

from lightning_sharedemb.files.vectors import scan, write_vectors


def read(path: Path) -> torch.Tensor:
    found = scan(path)
    table, start = torch.empty(found.count, found.width), 0
    for chunk in found.chunks():
        table[start : start + len(chunk)] = chunk
        start += len(chunk)
    return table


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(label: str, ours: Callable[[], object], theirs: Callable[[], object], repeats: int) -> None:
    our_time, their_time = np.min([(seconds(ours), seconds(theirs)) for _ in range(repeats)], axis=0)
    print(f"{label:<25}{our_time:>10.2f}{their_time:>12.2f}{their_time / our_time:>14.1f}")


def their_write(path: Path, vectors: KeyedVectors) -> None:
    if path.suffix == ".safetensors":
        save_file({"weight": torch.from_numpy(vectors.vectors)}, path, {"tokens": json.dumps(vectors.index_to_key)})
    else:
        vectors.save_word2vec_format(str(path), binary=".bin" in path.suffixes)


def their_read(path: Path) -> object:
    if path.suffix == ".safetensors":
        return load_file(path)["weight"].clone()  # Without the copy, the file is only mapped.
    return KeyedVectors.load_word2vec_format(str(path), binary=".bin" in path.suffixes)


def measure(path: Path, vectors: KeyedVectors, repeats: int) -> None:
    table = torch.from_numpy(vectors.vectors)
    compare(
        f"write {path.name}",
        lambda: write_vectors(path, vectors.index_to_key, *table.shape, table.dtype, table.split(4096)),
        lambda: their_write(path, vectors),
        repeats,
    )
    compare(f"read {path.name}", lambda: read(path), lambda: their_read(path), repeats)
    assert torch.equal(read(path), table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--suffixes", nargs="+", default=[".txt", ".bin", ".safetensors"])
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    vectors = KeyedVectors(arguments.width)
    tokens = [f"word{index}" if index % 2 else f"слово{index}" for index in range(arguments.rows)]
    vectors.add_vectors(tokens, np.random.default_rng(0).standard_normal((arguments.rows, arguments.width), np.float32))
    for index, token in enumerate(tokens):  # gensim writes the most frequent token first.
        vectors.set_vecattr(token, "count", arguments.rows - index)

    print(f"{arguments.rows} rows of {arguments.width} numbers")
    print(f"{'':<25}{'ours, s':>10}{'theirs, s':>12}{'times faster':>14}")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in arguments.suffixes:
            measure(Path(folder, f"words{suffix}"), vectors, arguments.repeats)


if __name__ == "__main__":
    main()
