"""Split a DataLoader's samples over ranks, so that each sample is used once."""

import copy
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler
from typing_extensions import override

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.placement import Ranks
from lightning_sharedemb.ranks.points import Point

SEEDS_APART = 1_000_003
"""Each of a model's loaders shuffles in its own way. A sampler adds the epoch to its seed."""
_RANDOM_SAMPLER_OF_TORCHDATA = "torchdata.stateful_dataloader.sampler", "RandomSampler"
"""What a ``StatefulDataLoader`` shuffles with. A resume needs the same order again."""


class CommonOrder(DistributedSampler[Any]):
    """This rank's share of what any sampler yields. Each rank's copy of that sampler may draw another order."""

    order: list[Any] | None = None
    """What the first rank has drawn for this pass."""

    def __init__(self, sampler: Any, num_replicas: int, rank: int) -> None:
        if not hasattr(sampler, "__len__"):
            raise TypeError(
                f"The sampler {type(sampler).__name__} has no length, so it cannot be split over the ranks. Give it"
                " `__len__`, or split the data yourself and pass `use_distributed_sampler=False`."
            )
        super().__init__(sampler, num_replicas, rank, shuffle=False)
        self.whole = sampler

    def agree_on_order(self, control: Control, ranks: Ranks) -> None:
        """Before each pass. All of the ``ranks`` call it."""
        order = list(self.whole) if control.rank == ranks[0] else None
        self.order = control.broadcast(Point.SAMPLE_ORDER, order, ranks[0], ranks)

    @override
    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.whole, "set_epoch"):
            self.whole.set_epoch(int(epoch))

    @override
    def __iter__(self) -> Iterator[Any]:
        order = list(self.whole) if self.order is None else self.order
        return iter(order[self.rank : self.total_size : self.num_replicas])


class EvenBatches(BatchSampler):
    """As many batches as the rank with the most samples has, if there are enough samples. The last ones are smaller."""

    def __init__(self, share: DistributedSampler[Any], batch_size: int, smallest: int) -> None:
        """A batch has at least ``smallest`` samples, unless the longest rank's last one has fewer."""
        super().__init__(share, batch_size, drop_last=False)
        most = math.ceil(share.total_size / share.num_replicas)
        self._samples = len(share)
        self._batches = min(self._samples, math.ceil(most / batch_size))
        self._smallest = min(smallest, most % batch_size or batch_size, self._samples // max(self._batches, 1))

    @override
    def __len__(self) -> int:
        return self._batches

    @override
    def __iter__(self) -> Iterator[list[int]]:
        indices, left = iter(self.sampler), self._samples
        for later in reversed(range(self._batches)):
            size = min(self.batch_size, left - later * self._smallest)
            left -= size
            yield list(islice(indices, size))


def sampler_of(loader: Any) -> Any:
    """A loader that was given a ``batch_sampler`` does not use its own ``sampler``."""
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def is_split(sampler: Any) -> bool:
    """Whether the user has seen to that, if only inside a sampler of batches."""
    return any(isinstance(each, DistributedSampler) for each in (sampler, getattr(sampler, "sampler", None)))


def is_plain_split(sampler: Any, ranks: int) -> bool:
    """Whether it is torch's own for so many ranks, and would repeat samples to make their shares equal."""
    return type(sampler) is DistributedSampler and not sampler.drop_last and sampler.num_replicas == ranks > 1


def split_of(sampler: Any, seed: int, num_replicas: int, rank: int) -> DistributedSampler[Any]:
    """A sampler of every ``num_replicas``-th sample, in an order that ``sampler`` could give."""
    kind = type(sampler)
    is_random = kind is RandomSampler or (kind.__module__, kind.__name__) == _RANDOM_SAMPLER_OF_TORCHDATA
    is_shuffle = is_random and not sampler.replacement and len(sampler) == len(sampler.data_source)
    if is_shuffle or kind is SequentialSampler:
        return DistributedSampler(sampler.data_source, num_replicas, rank, is_shuffle, seed)
    return CommonOrder(sampler, num_replicas, rank)


def unpadded(sampler: DistributedSampler[Any], batches: Any) -> DistributedSampler[Any]:
    """A copy that repeats no sample. If the batch sampler has ``drop_last``, all ranks drop the same joined batch."""
    total = len(sampler.dataset)  # type: ignore[arg-type]
    if getattr(batches, "drop_last", False):  # Another class drops its own, and its `batch_size` may count tokens.
        total -= total % (sampler.num_replicas * (batches.batch_size if type(batches) is BatchSampler else 1))
    share = copy.copy(sampler)
    share.drop_last, share.total_size = True, total  # so it cuts its list of indices there, and pads nothing
    share.num_samples = len(range(share.rank, total, share.num_replicas))
    return share


def with_share(loader: DataLoader[Any], share: DistributedSampler[Any], batches: Any, smallest: int) -> DataLoader[Any]:
    """A copy of the loader that reads ``share``, in batches like those of the batch sampler ``batches``."""
    if type(batches) is BatchSampler:
        batches = EvenBatches(share, batches.batch_size, smallest)
    elif batches is not None:
        batches = copy.copy(batches)
        batches.sampler = share
    loader = independent(loader)
    vars(loader).update(sampler=share, batch_sampler=batches)  # A DataLoader refuses the assignment.
    return loader


def independent(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy that can be read beside the loader. With persistent workers, one loader has one iterator."""
    loader = copy.copy(loader)
    vars(loader)["_iterator"] = None
    return loader
