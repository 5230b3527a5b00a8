"""Time examples/word2vec.py to a target score on WordSim353, beside gensim's skip-gram.

All train on gensim's head500.noblanks.cor with the recipe's width, window, negatives, subsampling and minimum count,
ours on 2 ranks and gensim on 2 threads. gensim reads the text through `corpus_file`. It runs with its own learning rate
and with higher ones, since the recipe's is tuned.

For each seed the contenders take turns. Each trains anew, in a fresh process, until it has found the fewest epochs that
reach the target, and only that run counts. It is timed three ways:

- training: the epochs, with the loader.
- from text: also reading the text, building the vocabulary, starting the ranks, loading numba and getting the vectors.
- with imports: also starting Python and importing the libraries.
"""

import argparse
import importlib.util
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

# Functions import torch and gensim themselves, so that neither contender's time includes the other's imports.
DATA = Path(importlib.util.find_spec("gensim").origin).parent / "test" / "test_data"
CORPUS = str(DATA / "head500.noblanks.cor")
RECIPE = str(Path(__file__).parents[1] / "examples" / "word2vec.py")
EPOCHS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 20, 30, 50)


@dataclass
class Contender:
    name: str
    alpha: float | None  # gensim's learning rate, or None for the recipe
    epochs: int  # where the search starts
    most_epochs: int


@dataclass
class Run:
    epochs: int
    training: float
    from_text: float
    with_imports: float
    wordsim: float
    simlex: float


def wordsim(index: dict[str, int], vectors: np.ndarray, ratings_file: str = "wordsim353.tsv") -> tuple[float, int]:
    """Spearman's correlation with people's ratings, and the number of pairs whose stems are both known."""
    from gensim.parsing.porter import PorterStemmer
    from scipy.stats import spearmanr

    stem = PorterStemmer().stem
    lines = (DATA / ratings_file).read_text(encoding="utf-8").lower().splitlines()
    pairs = [(stem(a), stem(b), float(rating)) for a, b, rating in (x.split("\t") for x in lines if x[0] != "#")]
    known = [(index[a], index[b], rating) for a, b, rating in pairs if a in index and b in index]
    first, second, ratings = map(list, zip(*known))
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return float(spearmanr((unit[first] * unit[second]).sum(1), ratings).statistic), len(known)


def scores(index: dict[str, int], vectors: np.ndarray) -> tuple[float, float]:
    return wordsim(index, vectors)[0], wordsim(index, vectors, "simlex999.txt")[0]


def train_ours(options: list[str], launched: float) -> Run | None:
    """Only rank 0 has a result. The scores are those of the exported file."""
    import lightning as L
    import torch

    class Stopwatch(L.Callback):
        def on_train_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
            with torch.no_grad():
                model.words(torch.zeros(1, dtype=torch.int64, device=model.device))  # A first lookup loads numba.
            trainer.strategy.barrier()
            self.start = time.time()

        def on_train_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
            trainer.callback_metrics["seconds"] = torch.tensor(time.time() - self.start)  # These outlive a fork.

    recipe = runpy.run_path(RECIPE)
    start = time.time()
    settings, corpus = recipe["parse"]([CORPUS, *options])
    trainer, model = recipe["train"](corpus, settings, callbacks=[Stopwatch()], enable_progress_bar=False)
    model.words.full_tensor()
    end = time.time()

    from gensim.models import KeyedVectors

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vectors.bin")
        model.words.save_vectors(path, corpus.tokens)
        if not trainer.is_global_zero:
            return None
        exported = KeyedVectors.load_word2vec_format(path, binary=True)
    training = float(trainer.callback_metrics["seconds"])
    return Run(settings.epochs, training, end - start, end - launched, *scores(exported.key_to_index, exported.vectors))


def train_gensim(options: dict[str, float], launched: float) -> Run:
    from gensim.models import Word2Vec

    start = time.time()
    model = Word2Vec(sg=1, **options)
    model.build_vocab(corpus_file=CORPUS)
    built = time.time()
    model.train(corpus_file=CORPUS, total_words=model.corpus_total_words, epochs=model.epochs)
    end = time.time()
    return Run(model.epochs, end - built, end - start, end - launched, *scores(model.wv.key_to_index, model.wv.vectors))


def run_alone(alpha: float | None, epochs: int, seed: int, settings: argparse.Namespace, others: list[str]) -> Run:
    """Train once, in a fresh process."""
    if alpha is None:
        job = {"recipe": [*others, "--epochs", str(epochs), "--seed", str(seed)]}
    else:
        shared = {"vector_size": settings.width, "window": settings.window, "negative": settings.negatives}
        shared |= {"sample": settings.subsample, "min_count": settings.min_count, "workers": settings.ranks}
        job = {"gensim": {**shared, "alpha": alpha, "epochs": epochs, "seed": seed}}
    command = [sys.executable, __file__, "--job", json.dumps({**job, "launched": time.time()})]
    process = subprocess.run(command, capture_output=True, text=True, check=False, timeout=1800)
    if process.returncode:
        sys.exit(process.stderr)
    return Run(**json.loads(process.stdout.splitlines()[-1]))


def work(job: dict) -> None:
    if "gensim" in job:
        run = train_gensim(job["gensim"], job["launched"])
    else:
        run = train_ours(job["recipe"], job["launched"])
    if run is not None:
        print(json.dumps(asdict(run)))


def search(
    contender: Contender, seed: int, target: float, settings: argparse.Namespace, others: list[str]
) -> Run | None:
    """The run that reaches the target where the next shorter one does not, or None if the longest falls short."""
    choices = [epochs for epochs in EPOCHS if epochs < contender.most_epochs] + [contender.most_epochs]
    place = choices.index(min(contender.epochs, contender.most_epochs))
    best, tried = None, set()
    while 0 <= place < len(choices) and place not in tried:
        tried.add(place)
        run = run_alone(contender.alpha, choices[place], seed, settings, others)
        print(f"seed {seed}, {contender.name}, {run.epochs} epochs: {run.wordsim:.3f} in {run.training:.2f} s")
        if run.wordsim >= target:
            best = run
            place -= 1
        else:
            place += 1
    return best


def summary(runs: list[Run], field: str, digits: str) -> str:
    values = [getattr(run, field) for run in runs]
    if not values:
        return "-"
    return f"{statistics.median(values):{digits}} ({min(values):{digits}} to {max(values):{digits}})"


def report(results: dict[str, list[Run]], target: float, seeds: int) -> None:
    columns = {"epochs": "g", "training": ".2f", "from_text": ".2f", "with_imports": ".2f", "simlex": ".3f"}
    print(f"\nTo {target} on WordSim353: the median and range over the seeds that got there.\n")
    print("| | seeds | epochs | training, s | from text, s | with imports, s | SimLex-999 |")
    print("|---|---|---|---|---|---|---|")
    for name, runs in results.items():
        cells = [summary(runs, field, digits) for field, digits in columns.items()]
        print(f"| {name} | {len(runs)} of {seeds} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options go to the recipe, such as --seed 1 for the first seed, or --epochs 10 for its most.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or --seed would mean --seeds
    )
    parser.add_argument("--target", type=float, default=0.58, help="the score to reach (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=5, help="how many (default: %(default)s)")
    parser.add_argument(
        "--alphas", type=float, nargs="*", default=[0.1, 0.15], help="gensim's tuned rates (default: %(default)s)"
    )
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args, others = parser.parse_known_args()
    if args.job:
        work(args.job)
        return
    if args.seeds < 1 or not all(alpha > 0 for alpha in args.alphas):
        parser.error("--seeds and --alphas must be above 0.")
    settings, _ = runpy.run_path(RECIPE)["parse"]([CORPUS, *others])

    # This run also fills numba's cache on disk.
    whole = run_alone(None, settings.epochs, settings.seed, settings, others)
    print(
        f"After {whole.epochs} epochs ours scores {whole.wordsim:.3f} on WordSim353, {whole.simlex:.3f} on SimLex-999."
    )

    contenders = [Contender("ours", None, 2, settings.epochs), Contender("gensim, defaults", 0.025, 10, EPOCHS[-1])]
    contenders += [Contender(f"gensim, alpha={alpha}", alpha, 3, 10) for alpha in dict.fromkeys(args.alphas)]
    results: dict[str, list[Run]] = {contender.name: [] for contender in contenders}
    for seed in range(settings.seed, settings.seed + args.seeds):
        for contender in contenders:
            if run := search(contender, seed, args.target, settings, others):
                results[contender.name].append(run)
    report(results, args.target, args.seeds)


if __name__ == "__main__":
    main()
