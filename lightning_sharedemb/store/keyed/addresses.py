"""The addresses of keyed tables."""

import functools
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels.arguments import BagRange, Check, IdRange
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.store.addresses import Addresses


class KeyAddresses(Addresses):
    """A key takes all 64 bits, so its address is a pair: the number of its table, and the key."""

    shape = (2,)
    count = None

    def __init__(self, names: Sequence[str], control: Control) -> None:
        super().__init__(control)
        self.starts = tuple(range(len(names)))
        self._names = names

    @override
    def locate(self, ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
        return torch.stack([kernels.locate(torch.zeros_like(ids), _with_one_row(ranges), check), ids], 1)

    @override
    def bound_bags(self, addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
        tables = self.leading(addresses)
        bounds = kernels.bound_bags(tables, offsets, ranges, check)
        addresses[:, 0] = tables
        return bounds

    @override
    def leading(self, addresses: Tensor) -> Tensor:
        return addresses[:, 0].clone(memory_format=torch.contiguous_format)

    @override
    def of_ids(self, table: int, ids: Tensor) -> Tensor:
        return torch.stack([torch.full_like(ids, table), ids], 1)

    @override
    def ids(self, table: int, addresses: Tensor) -> NoReturn:
        refuse_gradient(self._names[table])

    @override
    def of_rows(self, table: int, rows: Tensor) -> Tensor:
        return self.of_ids(table, rows)

    @override
    def rows(self, table: int, addresses: Tensor) -> Tensor:
        return addresses[:, 1]


def refuse_gradient(name: str) -> NoReturn:
    raise RuntimeError(
        f"'{name}' is keyed, so its gradient is no tensor. It cannot be read, assigned, or shown to a hook on the"
        " weight or to `autograd.grad`. You can take its norm, scale it, clamp it and clear it. For anything else, put"
        " a hook on the rows that a lookup returns."
    )


@functools.lru_cache(1024)
def _with_one_row(ranges: tuple[IdRange, ...]) -> tuple[IdRange, ...]:
    """Then the address of the id 0 is the number of the table."""
    return tuple(each._replace(table_rows=1) for each in ranges)
