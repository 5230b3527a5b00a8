"""Ours beside DDP, one process, TorchRec and a step with no embedding. Writes a table and a plot.

Contenders alternate within each round, and must compute the same rows. TorchRec is optional:
pip install --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0 && pip install tensordict pyre-extensions iopath
"""

import argparse
import itertools
import json
import statistics
from dataclasses import replace
from pathlib import Path

import harness
import torch.distributed as dist
import workload
from workload import Work

BASE, SMALL = Work(), Work(ids=3_600, steps=40)
POOLED = replace(BASE, pooled=True)
CASES = [
    BASE,
    replace(BASE, tables=26, calls="columns"),
    replace(BASE, tables=26, calls="stacked"),
    replace(BASE, tables=300, calls="columns"),
    replace(BASE, tables=300, calls="stacked"),
    replace(BASE, tables=26),
    POOLED,
    replace(POOLED, tables=26, calls="columns"),
    replace(POOLED, tables=300, calls="columns"),
    replace(POOLED, tables=26, calls="a mapping"),
    replace(POOLED, tables=26),
    replace(BASE, zipf=False),
    SMALL,
    replace(SMALL, zipf=False),
    replace(SMALL, pooled=True),
    replace(BASE, width=16),
    replace(BASE, width=256, rows=500_000, steps=10),
    replace(BASE, optimizer="SparseAdam"),
    replace(BASE, optimizer="SGD"),
    replace(BASE, optimizer="SGD", rows=20_000_000),
    replace(BASE, ranks=1),
    replace(SMALL, ranks=1),
    replace(BASE, optimizer="AdamW", steps=8),
]
COLUMNS = ["ours", *harness.TRANSPORTS, "DDP", "TorchRec", "one process", "ceiling"]
Times = dict[str, dict[str, list[float]]]


def contenders(work: Work) -> list[str]:
    if work.ranks == 1:
        return ["ours", "one process", "ceiling"]
    if work.calls in ("columns", "stacked"):  # these are set against one table
        return [*harness.TRANSPORTS, "one process", "ceiling"]
    torchrec = workload.HAS_TORCHREC and work.optimizer in ("Adagrad", "SGD")  # it has no others on the CPU
    offered = workload.SHARDINGS[work.pooled :]  # nor does it split bags by rows there
    shardings = [f"TorchRec {sharding}" for sharding in offered if torchrec]
    return [*harness.TRANSPORTS, "DDP", *shardings, "one process", "ceiling"]


def measure(works: list[Work], columns: list[str], rounds: int, path: Path) -> None:
    """Each round takes every work in turn, so that a machine whose speed drifts treats them alike."""
    all_times: Times = {
        str(work): {name: [] for name in contenders(work) if column_of(name) in columns} for work in works
    }
    for _ in range(rounds):
        for work in works:
            times = all_times[str(work)]
            results = {name: workload.run(name, work) for name in times}
            if harness.rank() == 0:
                workload.check_same(work, {name: probe for name, (_, probe) in results.items()})
                for name, (milliseconds, _) in results.items():
                    times[name].append(milliseconds)
                print(f"{work}: " + ", ".join(f"{name} {found[-1]:.3g}" for name, found in times.items()), flush=True)
            if work.ranks > 1:  # TorchRec goes on in its best sharding only
                slower = sorted((name for name in times if name.startswith("TorchRec")), key=times.__getitem__)[1:]
                dist.broadcast_object_list(shared := [slower])
                for name in shared[0]:
                    del times[name]
    if harness.rank() == 0:
        path.write_text(json.dumps({**json.loads(path.read_text()), **all_times}))


def column_of(contender: str) -> str:
    return next(column for column in COLUMNS if contender.startswith(column))


def table(times: Times) -> str:
    rows = {work: {column_of(name): found for name, found in row.items()} for work, row in times.items()}
    columns = [column for column in COLUMNS if any(column in row for row in rows.values())]
    lines = [["work", *columns], ["---"] * (len(columns) + 1)]
    lines += [
        [work, *(harness.spread(row[name]) if name in row else "" for name in columns)] for work, row in rows.items()
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratios(times: Times) -> str:
    """Our times against those of one table and of the peers. Each ratio is taken within a round."""
    lines = []
    for work, transport in itertools.product(CASES, harness.TRANSPORTS):
        ours = times.get(str(work), {}).get(transport)
        if not ours:
            continue
        for name, theirs in times[str(work)].items():
            if name.startswith(("DDP", "TorchRec")):
                speeds = [their / our for our, their in zip(ours, theirs)]
                lines.append(f"- {work}, {transport}: {harness.spread(speeds)} times as fast as {name}\n")
        for other in (replace(work, tables=1), replace(work, calls="stacked")):
            if work.calls == "columns" and str(other) in times:
                costs = [our / one for our, one in zip(ours, times[str(other)][transport])]
                lines.append(f"- {work}, {transport}: {harness.spread(costs)} times the time of {other}\n")
    return "".join(lines)


def plot(times: Times, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 0.45 * len(times)), layout="constrained")
    axes = figure.subplots()
    for number, column in enumerate(COLUMNS):
        points = [
            (y, found) for y, row in enumerate(times.values()) for name, found in row.items() if name.startswith(column)
        ]
        if points:
            middles = [statistics.median(found) for _, found in points]
            errors = [[abs(end(found) - middle) for (_, found), middle in zip(points, middles)] for end in (min, max)]
            axes.errorbar(middles, [y + (number - 3) / 12 for y, _ in points], xerr=errors, fmt="o", label=column)
    axes.set(xscale="log", xlabel="milliseconds per Trainer step (median and range of the rounds)", title=title)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(COLUMNS))
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=int, nargs="+", help="numbers of the cases to run, from 0")
    parser.add_argument("--contenders", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    chosen = [work for number, work in enumerate(CASES) if number in (arguments.only or [number])]
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = arguments.output / "cpu.json"
    results.write_text("{}")
    for ranks in dict.fromkeys(work.ranks for work in chosen):
        same_ranks = [work for work in chosen if work.ranks == ranks]
        harness.launch(measure, ranks, same_ranks, arguments.contenders, arguments.rounds, results)
    measured, machine = json.loads(results.read_text()), harness.hardware()
    results.with_suffix(".md").write_text(
        f"Milliseconds per step on {machine}.\n\n{table(measured)}\n\n{ratios(measured)}"
    )
    plot(measured, machine, results.with_suffix(".png"))
    print(results.with_suffix(".md").read_text())
