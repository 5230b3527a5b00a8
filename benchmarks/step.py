"""A whole Trainer step beside `strategy="ddp"` with sparse gradients, alternating in one run."""

import argparse
import statistics

import harness
import workload


def main(rounds: int) -> None:
    work, ratios = workload.Work(), []
    for _ in range(rounds):
        results = {name: workload.run(name, work) for name in ("shared_memory", "DDP")}
        workload.check_same(work, {name: probe for name, (_, probe) in results.items()})
        ours, theirs = (milliseconds for milliseconds, _ in results.values())
        ratios.append(theirs / ours)
        if harness.rank() == 0:
            print(f"ours {ours:.1f} ms, DDP {theirs:.1f} ms", flush=True)
    if harness.rank() == 0:
        print(f"{work}; {harness.hardware()}\nmedian ratio {statistics.median(ratios):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    harness.launch(main, 2, parser.parse_args().rounds)
