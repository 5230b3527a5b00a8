"""Each rank sends every other its part of a tensor. The ranks must have met for it, and be ``committed``."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point

_SMALL_BYTES = 1 << 19
_FEW_RANKS = 4

Carried = dict[int, tuple[int, ...]] | None
"""The counts that a meeting has carried, by the rank that they are from."""


class Transfer:
    """One all-to-all of a tensor's rows. It allocates when it is made, and sends in :meth:`run`. Sizes are in rows."""

    def __init__(
        self, like: Tensor, sent: Sequence[int], received: Sequence[int], most: int, result: Tensor | None = None
    ) -> None:
        """``most`` bounds the rows between any two ranks, and all ranks agree on it."""
        if result is None:
            result = buffers.empty((sum(received), *like.shape[1:]), like.dtype, like.device)
        self.result = result
        self._sent = list(sent)
        self._received = list(received)
        self._row_bytes = like.shape[1:].numel() * like.itemsize
        self._is_small = like.is_cpu and most * self._row_bytes <= _SMALL_BYTES

    def run(self, control: Control, tensor: Tensor) -> Tensor:
        if not (self._is_small and control.can_swap):
            control.run(Point.ROWS, dist.all_to_all_single, self.result, tensor, self._received, self._sent)
            return self.result
        # For so few bytes, gloo's threads take several times longer to hand over than a Unix socket takes to deliver.
        source = tensor.view(-1).view(torch.uint8).numpy()
        target = self.result.view(-1).view(torch.uint8).numpy()
        parts = {rank: source[span].tobytes() for rank, span in self._spans(self._sent)}
        own = parts.pop(control.rank)
        parts = control.swap(Point.ROWS, parts)
        parts[control.rank] = own
        for rank, span in self._spans(self._received):
            target.data[span] = parts[rank]
        return self.result

    def _spans(self, sizes: list[int]) -> Iterator[tuple[int, slice]]:
        for rank, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0))):
            yield rank, slice(start * self._row_bytes, stop * self._row_bytes)


def for_header(control: Control, counts: Sequence[int]) -> Carried:
    """Among few ranks, the meeting before an exchange carries everybody's counts, which saves a round trip."""
    return {control.rank: tuple(counts)} if control.size <= _FEW_RANKS else None


def swap_counts(control: Control, counts: Sequence[Sequence[int]], carried: Sequence[Carried]) -> list[list[int]]:
    """Each list of ``counts`` has a number for each rank. Returns, for each list, the ranks' numbers for this one."""
    if control.size <= _FEW_RANKS:
        found = []
        for by_sender in carried:
            for_this_rank = [0] * control.size
            if by_sender is not None:
                for sender, numbers in by_sender.items():
                    for_this_rank[sender] = numbers[control.rank]
            found.append(for_this_rank)
        return found
    sent = torch.tensor(list(zip(*counts)), dtype=torch.int64, device="cpu")
    one_each = [1] * control.size
    return Transfer(sent, one_each, one_each, most=1).run(control, sent).T.tolist()
