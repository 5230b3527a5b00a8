"""Keep a resume from starting the training loaders before they have their positions.

``trainer.estimated_stepping_batches`` starts them to learn their length, and Lightning then goes on with that pass.
"""

from collections.abc import Callable, Iterator
from typing import Any

from ..base import compat
from ..base.framework import CombinedLoader, pl
from ..base.private import Patches
from .position import is_stateful
from .rank_loaders import RankLoaders, iterator_of


class _LengthOnly:
    """Stands for Lightning's fetcher. It gives the loaders their length, and takes nothing from them."""

    def setup(self, loaders: CombinedLoader) -> None:
        if isinstance(loaders, RankLoaders):
            compat.loader_iterator.set(loaders, loaders.lay_out())
        else:
            compat.loader_iterator.set(loaders, iterator_of(loaders, loaders.flattened, loaders.limits))

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def teardown(self) -> None:
        pass


def prevent(trainer: pl.Trainer, patches: Patches) -> None:
    """Until training begins, loaders are only measured. Lightning then sets them up again."""
    if (started := compat.training_loader(trainer)) is not None:  # by the `setup` hook, before the file was opened
        loaders = started.flattened
        if any(isinstance(loader, Iterator) for loader in loaders) and not any(map(is_stateful, loaders)):
            return  # The batch that is gone from the iterator exists only in that pass.

    def train(original: Callable[[], None]) -> None:
        until_training.close()
        compat.training_loader.set(trainer, None)
        original()

    until_training = patches.enter_context(Patches())
    until_training.wrap(*compat.CHOOSE_FETCHER, lambda *_: _LengthOnly())
    until_training.wrap(trainer, compat.TRAINING, train)
