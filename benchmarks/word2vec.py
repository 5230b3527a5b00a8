"""Score examples/word2vec.py on WordSim353, and time it to a target score beside gensim's skip-gram.

Both train on gensim's head500.noblanks.cor with the recipe's defaults, ours on 2 ranks and gensim on 2 threads. Times
count training only, and are taken at the end of the first epoch that reaches the target. gensim's learning rate decays
over the whole run, so it trains anew for each number of epochs, and only the first run that reaches the target counts.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import lightning as L
import numpy as np
from gensim.models import KeyedVectors, Word2Vec
from gensim.models.word2vec import LineSentence
from gensim.parsing.porter import PorterStemmer
from gensim.test.utils import datapath
from scipy.stats import spearmanr

CORPUS = datapath("head500.noblanks.cor")
GENSIM_EPOCHS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 30, 50)


def wordsim(index: dict[str, int], vectors: np.ndarray) -> tuple[float, int]:
    """Spearman's correlation with people's ratings, and the number of pairs whose stems are both known."""
    stem = PorterStemmer().stem
    lines = Path(datapath("wordsim353.tsv")).read_text(encoding="utf-8").lower().splitlines()
    pairs = [(stem(a), stem(b), float(rating)) for a, b, rating in (x.split("\t") for x in lines if x[0] != "#")]
    known = [(index[a], index[b], rating) for a, b, rating in pairs if a in index and b in index]
    first, second, ratings = map(list, zip(*known))
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return float(spearmanr((unit[first] * unit[second]).sum(1), ratings).statistic), len(known)


class Stopwatch(L.Callback):
    """Scores the table after each epoch, with the clock stopped."""

    def __init__(self, tokens: list[str]) -> None:
        self.index = {token: row for row, token in enumerate(tokens)}
        self.results: list[tuple[int, float, float]] = []
        self.seconds = self.start = 0.0

    def on_train_epoch_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        trainer.strategy.barrier()
        self.start = time.perf_counter()

    def on_train_epoch_end(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        self.seconds += time.perf_counter() - self.start
        score, _ = wordsim(self.index, model.words.full_tensor().numpy())
        self.results.append((trainer.current_epoch + 1, self.seconds, score))


def train_gensim(settings: argparse.Namespace, target: float) -> list[tuple[int, float, float]]:
    sentences, results = list(LineSentence(CORPUS)), []
    for epochs in GENSIM_EPOCHS:
        model = Word2Vec(
            sg=1,
            vector_size=settings.width,
            window=settings.window,
            negative=settings.negatives,
            sample=settings.subsample,
            min_count=settings.min_count,
            workers=settings.ranks,
            seed=settings.seed,
        )
        model.build_vocab(sentences)
        start = time.perf_counter()
        model.train(sentences, total_examples=len(sentences), epochs=epochs)
        results.append((epochs, time.perf_counter() - start, wordsim(model.wv.key_to_index, model.wv.vectors)[0]))
        if results[-1][2] >= target:
            break
    return results


def report(name: str, results: list[tuple[int, float, float]], target: float) -> None:
    print(f"\n{name:<8}{'epochs':>8}{'seconds':>10}{'score':>8}")
    for epochs, seconds, score in results:
        print(f"{epochs:>16}{seconds:>10.1f}{score:>8.3f}")
    reached = [f"after {seconds:.1f} s" for _, seconds, score in results if score >= target]
    print(f"{name} reached {target} {reached[0]}" if reached else f"{name} did not reach {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the recipe, such as --seed 1.")
    parser.add_argument("--target", type=float, default=0.58, help="the score to reach (default: %(default)s)")
    args, others = parser.parse_known_args()
    recipe = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "word2vec.py"))
    settings, corpus = recipe["parse"]([CORPUS, *others])
    watch = Stopwatch(corpus.tokens)
    trainer, model = recipe["train"](corpus, settings, callbacks=[watch], enable_progress_bar=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vectors.txt")
        model.words.save_vectors(path, corpus.tokens)
        if not trainer.is_global_zero:
            return
        exported = KeyedVectors.load_word2vec_format(path)
    score, pairs = wordsim(exported.key_to_index, exported.vectors)
    print(f"\nThe exported file scores {score:.3f} on WordSim353, over the {pairs} pairs in its vocabulary.")
    report("ours", watch.results, args.target)
    report("gensim", train_gensim(settings, args.target), args.target)


if __name__ == "__main__":
    main()
