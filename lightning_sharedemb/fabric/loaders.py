"""Split a loop's DataLoader so that each sample is used once, and let an epoch last until its longest rank ends."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.runs import sampling

from ..trainer.base.framework import sized_len
from . import compat
from .run import EQUAL_SHARES, LoopRun

_MOST_WITHOUT_TRAINING = 100
"""A loop that passes over so many batches of no samples would never join the others."""


def set_up(
    run: LoopRun, original: Callable[..., Any], fabric: Any, loader: DataLoader[Any], splits: bool, moves: bool
) -> Any:
    """Stands for Fabric's own function, which repeats samples to make the shares equal."""
    control, sampler, batches = run.control, sampling.sampler_of(loader), loader.batch_sampler
    is_given = sampling.is_plain_split(sampler, control.size)
    splits &= control.size > 1 and not (sampling.is_split(sampler) or isinstance(loader.dataset, IterableDataset))
    if not (is_given or splits):
        prepared = original(fabric, loader, False, moves)
        return RankLoader(compat.inner_loader(prepared), prepared.device, run, 0, None)
    number = run.count_loader()
    if not is_given:
        seed = control.broadcast(Point.SAMPLE_ORDER, int(os.environ.get("PL_GLOBAL_SEED", 0)))
        sampler = sampling.split_of(sampler, seed + (number - 1) * sampling.SEEDS_APART, control.size, control.rank)
    share = sampling.unpadded(sampler, batches)
    if is_given or batches is None or type(batches) is BatchSampler:
        layers = (layer for model in run.models.values() for layer in model.modules())
        smallest = 2 if any(isinstance(layer, torch_compat.BatchNorm) for layer in layers) else 1
        prepared = original(fabric, sampling.with_share(loader, share, batches, smallest), False, moves)
    else:  # Fabric builds a batch sampler of another class anew.
        with patched(fabric, **{compat.CHOOSE_SAMPLER: lambda *_, **__: share}):
            prepared = original(fabric, loader, True, moves)
    longest = max(length or 0 for length in control.gather(Point.LOADER_LENGTHS, sized_len(prepared)))
    return RankLoader(compat.inner_loader(prepared), prepared.device, run, number, longest or None)


class _Begun(int):
    """The epoch of a pass that has begun. A sampler that has a plain number has been given it for the next one."""


class RankLoader(compat.LoaderWrapper):
    """A rank that is training and has run out of batches gets ones of no samples, while the others have theirs."""

    def __init__(self, loader: DataLoader[Any], device: Any, run: LoopRun, number: int, longest: int | None) -> None:
        """``number`` is the same on all ranks for a loader that we have split, and otherwise 0."""
        super().__init__(loader, device)
        self._run = run
        self._longest = longest
        self._number = number
        self._trained_passes = 0
        self._has_evaluated = False

    def __len__(self) -> int:
        """The longest rank's if the split is ours, which schedulers need. After an evaluation, it is that pass's."""
        return self._longest if self._longest and not self._has_evaluated else super().__len__()

    def __iter__(self) -> Iterator[Any]:
        run, count, batch = self._run, 0, None
        with run.control.together():
            epoch, passes = self._start_pass(), run.passes
            for count, batch in enumerate(super().__iter__(), 1):  # noqa: B007
                run.note_batch(self, self._number, epoch)
                yield batch
            self._has_evaluated = run.passes == passes
            if run.control.size > 1 and not self._has_evaluated:
                self._trained_passes += 1
                try:
                    yield from self._follow_others(count, batch)
                finally:
                    run.ended.discard(self)

    def _start_pass(self) -> int | None:
        """Returns the epoch, if the ranks need the same one to split the samples between them."""
        self._run.ended.discard(self)
        self._has_evaluated = False
        sampler = sampling.sampler_of(compat.inner_loader(self))
        if not isinstance(sampler, DistributedSampler):
            return None
        epoch = _Begun(sampler.epoch + isinstance(sampler.epoch, _Begun))
        compat.next_epoch.set(self, epoch)  # Fabric gives it to the sampler again.
        sampler.set_epoch(epoch)
        if isinstance(sampler, sampling.CommonOrder):
            sampler.agree_on_order(self._run.control, self._run.control.everyone)
        return epoch if sampler.shuffle else None

    def _follow_others(self, own: int, last: Any) -> Iterator[Any]:
        """This rank has had its ``own`` batches in this pass."""
        run, given, unused = self._run, own, 0
        while True:
            are_all_here, (names, longest) = run.control.wait_for_others(Point.EPOCH_END, ({self._trained_passes}, own))
            if len(names) > 1:
                raise RuntimeError(
                    "The ranks are out of step: they have ended different passes over their loaders, so some samples"
                    f" were used twice or not at all. Start each pass on every rank. {EQUAL_SHARES}"
                )
            if are_all_here and given == longest:
                return
            parts = torch_compat.leaves(last)
            is_possible = all(isinstance(part, Tensor) and part.dim() and not part.is_nested for part in parts)
            if are_all_here or not is_possible or unused == _MOST_WITHOUT_TRAINING:
                raise RuntimeError(
                    f"Rank {run.control.rank} has run out after {own} batches while others go on, and the loop cannot"
                    f" give it one of no samples instead. {EQUAL_SHARES}"
                )
            warnings.warn(f"Rank {run.control.rank} has run out of batches, and gets ones of no samples.", stacklevel=2)
            run.ended.add(self)
            run.has_had_no_batch, passes = True, run.passes
            yield torch_compat.map_only(Tensor, lambda part: part[:0], last)
            given, unused = given + 1, unused + 1 if run.passes == passes else 0
