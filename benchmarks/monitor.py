"""What TableMonitor adds to a step, and with --plot the manual's picture of a run of the daily recipe."""

import argparse
import csv
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import harness
import workload
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from workload import Work

from lightning_sharedemb import KeyedEmbedding, SharedEmbeddingStrategy, TableMonitor

LIGHTNINGS_INTERVAL, INTERVAL = 50, 5
BASE = Work(steps=205)


class Keyed(workload.Ours):
    def table(self, rows: int) -> nn.Module:
        return KeyedEmbedding(self.work.width, evict_after=100)

    def look_up(self, ids: Tensor) -> list[Tensor]:
        return [self.tables[0](ids[0])]


CASES = {
    "one table": (workload.Ours, BASE),
    "one table, 3,600 ids": (workload.Ours, replace(BASE, ids=3_600)),
    "26 tables as columns": (workload.Collected, replace(BASE, tables=26, calls="columns")),
    "a keyed table": (Keyed, BASE),
}


def measure() -> None:
    """Logging steps and others take turns in one fit, so the machine's drift reaches both alike."""
    for name, (kind, work) in CASES.items():
        for transport in harness.TRANSPORTS:
            clock, strategy = harness.Clock(), SharedEmbeddingStrategy(transport=transport)
            with tempfile.TemporaryDirectory() as folder:
                options = {"logger": CSVLogger(folder), "log_every_n_steps": INTERVAL}
                trainer = harness.trainer(devices=2, strategy=strategy, callbacks=[clock, TableMonitor()], **options)
                trainer.fit(kind(work), harness.Batches(work.batches(harness.rank())))
            times = clock.milliseconds(warm_up=INTERVAL)
            logging = statistics.median(times[INTERVAL - 1 :: INTERVAL])
            other = statistics.median(time for step, time in enumerate(times, 1) if step % INTERVAL)
            if harness.rank() == 0:
                share = (logging - other) / LIGHTNINGS_INTERVAL / other
                print(f"{name}, {transport}: {other:.2f} ms, {logging:.2f} when it logs, so {share:.2%}", flush=True)


def draw(folder: Path, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = []
    for file in folder.glob("logs/*/metrics.csv"):
        with file.open() as lines:
            rows += [row for row in csv.DictReader(lines) if row.get("tables/users/keys")]
    rows.sort(key=lambda row: int(row["step"]))
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    names = "keys", "admitted", "evicted", "rows_updated", "grad_norm", "imbalance"
    for axes, name in zip(figure.subplots(2, 3, sharex=True).flat, names):
        for table, color in ("users", "#0b4f8a"), ("items", "#d98a2b"):
            points = [(int(row["step"]), float(row[key])) for row in rows if row[key := f"tables/{table}/{name}"]]
            axes.plot(*zip(*points), color=color, lw=1, label=table if name == "keys" else None)
        axes.set_title(name, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step", fontsize=10)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FOLDER", help="the --folder of examples/daily.py")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs" / "monitor.svg")
    arguments = parser.parse_args()
    if arguments.plot:
        draw(arguments.plot, arguments.output)
    else:
        print(harness.hardware())
        harness.launch(measure, 2)
