"""A test that is marked `sweep` runs a fixed sample. With SOAK=1, which `make soak` sets, it runs in full."""

import json
import os
import zlib
from collections import defaultdict

SOAK = os.environ.get("SOAK") == "1"


def draws(usually, in_soak):
    return in_soak if SOAK else usually


def covering(cases):
    """A few keys of `cases`, whose sets of values together hold all values."""
    chosen, missing = [], set().union(*cases.values())
    while missing:
        chosen.append(max(cases, key=lambda case: len(cases[case] & missing)))
        missing -= cases[chosen[-1]]
    return chosen


def left_out(items):
    """The cases that a sample can do without: the others give each parameter of their test each of its values."""
    tests = defaultdict(dict)
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        if item.get_closest_marker("sweep") and not item.get_closest_marker("gpu") and hasattr(item, "callspec"):
            tests[item.path, item.originalname][item] = {repr(pair) for pair in item.callspec.params.items()}
    return set() if SOAK else set().union(*(cases.keys() - covering(cases) for cases in tests.values()))


def run_trials(draw, outcome, root, seeds):
    """Print one line of JSON for each seed: the trial that it draws, and what came of it."""
    for seed in seeds:
        trial = draw(int(seed), root)
        try:
            result = outcome(trial, root / seed, root)
        except AssertionError as error:
            result = f"wrong: {error}"
        print(json.dumps({"seed": seed, "result": result, **trial._asdict()}), flush=True)
