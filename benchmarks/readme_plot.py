"""Draw the README's plot from the tables in docs/performance.md, so that the two show the same figures."""

import argparse
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROWS = {
    "2M x 64, 57,000 Zipf ids, Adagrad": "one table",
    "2M x 64, 57,000 Zipf ids, Adagrad, pooled": "one table, pooled",
    "26 tables, one by one": "26 tables, called one by one",
    "pooled, 26 tables, a mapping": "26 pooled tables in one call",
}
COLUMNS = {
    "ours, on shared memory": "#0b4f8a",
    "ours, on collectives": "#5fa8dc",
    "DDP with sparse gradients": "#8c8c8c",
    "TorchRec on the CPU": "#d98a2b",
}


def times_of(work: str, page: str) -> list[tuple[float, ...]]:
    """The median, the least and the most milliseconds of each contender."""
    (line,) = [line for line in page.splitlines() if re.match(rf"\| {re.escape(work)} \|( [^|]* \|){{6}}$", line)]
    cells = re.findall(r"([\d.]+) \(([\d.]+)-([\d.]+)\)", line)
    return [tuple(map(float, cell)) for cell in cells[: len(COLUMNS)]]


def draw(path: Path) -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    for row, work in enumerate(ROWS):
        for column, (median, least, most) in enumerate(times_of(work, page)):
            name, y = list(COLUMNS)[column], row + (column - 1.5) / 5
            whiskers = [[median - least], [most - median]]
            label = name if row == 0 else None
            axes.barh(y, median, height=0.18, color=COLUMNS[name], label=label, xerr=whiskers, error_kw={"lw": 0.8})
            axes.annotate(f"{median:.0f}", (most + 2, y), va="center", fontsize=9)
    axes.set_yticks(range(len(ROWS)), list(ROWS.values()))
    axes.set_xlabel("milliseconds per Trainer step on 2 CPU cores: median and range (lower is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLUMNS), frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DOCS / "speed.svg")
    draw(parser.parse_args().output)
