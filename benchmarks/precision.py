"""Score the word2vec and two-tower recipes over several seeds, with their rows in float32 and in bfloat16."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from gensim.models import KeyedVectors
from word2vec import CORPUS, wordsim

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(recipe: str, *arguments: object) -> str:
    command = [sys.executable, EXAMPLES / recipe, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=1800).stdout


def word2vec(folder: Path, seed: int, bfloat16: bool) -> dict[str, float]:
    output, options = folder / "vectors.bin", ["--bfloat16"] if bfloat16 else []
    run("word2vec.py", CORPUS, "--output", output, "--seed", seed, *options)
    exported = KeyedVectors.load_word2vec_format(output, binary=True)
    return {"WordSim353": wordsim(exported.key_to_index, exported.vectors)[0]}


def two_tower(folder: Path, seed: int, bfloat16: bool) -> dict[str, float]:
    settings, config = (EXAMPLES / "two_tower.yaml").read_text(), folder / "settings.yaml"
    assert "bfloat16: false" in settings
    config.write_text(settings.replace("bfloat16: false", f"bfloat16: {bfloat16}"))
    last_line = run("two_tower.py", "--config", config, "--seed_everything", seed).splitlines()[-1]
    return {name: float(score) for name, score in re.findall(r"(\S+)=(\S+)", last_line)}


def summary(scores: list[float]) -> str:
    return f"{statistics.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    print("| recipe | score | float32 | bfloat16 |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        for recipe in (two_tower, word2vec):
            results = [[recipe(Path(temporary), seed, bfloat16) for seed in seeds] for bfloat16 in (False, True)]
            for name in results[0][0]:
                cells = [summary([scores[name] for scores in by_seed]) for by_seed in results]
                print(f"| {recipe.__name__} | {name} | {' | '.join(cells)} |", flush=True)
