"""A step in this checkout and at an earlier commit, alternating in one run. Each is a fresh process."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import harness
import workload
from compare import CASES

ROOT = Path(__file__).parents[1]


def measure(work: workload.Work) -> None:
    times = [workload.run(transport, replace(work, steps=40))[0] for transport in harness.TRANSPORTS]
    if harness.rank() == 0:
        print(*times, flush=True)


def compare(commit: str, rounds: int, case: int) -> None:
    command = [sys.executable, __file__, "--case", str(case)]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "lightning_sharedemb"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        times: dict[str, list[list[float]]] = {"this checkout": [], commit: []}
        for _ in range(rounds):
            for found, package in zip(times.values(), (ROOT, folder)):
                environment = {**os.environ, "PYTHONPATH": str(package)}
                output = subprocess.check_output(command, env=environment, timeout=600)
                found.append([float(number) for number in output.split()])
    print(f"{CASES[case]}; {harness.hardware()}")
    for number, transport in enumerate(harness.TRANSPORTS):
        now, then = ([row[number] for row in found] for found in times.values())
        ratio = statistics.median(now) / statistics.median(then)
        print(f"{transport}: {harness.spread(now)} ms, at {commit} {harness.spread(then)} ms: {ratio:.2f}x the time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", help="without it, only print this checkout's milliseconds")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--case", type=int, default=0, help="one of compare.py's on 2 ranks; 0 has one table")
    arguments = parser.parse_args()
    if arguments.commit:
        compare(arguments.commit, arguments.rounds, arguments.case)
    else:
        harness.launch(measure, 2, CASES[arguments.case])
