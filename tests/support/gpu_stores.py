"""What the stores of a GPU have done in a run, so that a test can tell that it has reached them."""

import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager

from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.store.cache import RowCache
from lightning_sharedemb.store.keyed.device_keys import DeviceKeys
from tests.support.training import train


@contextmanager
def noting_events():
    events = Counter()

    def counted(kind, name, event, change=None):
        """`change` gives the count of one call from a value before and after it."""

        original = getattr(kind, name)

        def call(self, *arguments):
            before = change and change(self)
            result = original(self, *arguments)
            events[event] += 1 if change is None else int(((before != change(self)) & (before >= 0)).sum())
            return result

        return patched(kind, **{name: call})

    with ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.filterwarnings("always", "The keys of")
        stack.enter_context(counted(RowCache, "before_update", "displaced", lambda self: self._memory.tags.clone()))
        stack.enter_context(counted(DeviceKeys, "admit", "stepped"))
        stack.enter_context(counted(DeviceKeys, "_grow_rows", "grown"))
        stack.enter_context(counted(DeviceKeys, "_sweep", "swept"))
        yield events
    events["moved"] = sum("have outgrown the GPU" in str(each.message) for each in caught)


def train_with_events(case, **options):
    with noting_events() as events:
        return train(case, **options), events
