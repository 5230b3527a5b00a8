"""What the kernels take and give, besides plain tensors.

An *address* is a row's number when a store's tables are laid end to end, each in the order of its ids. Its owner is
``address % owners``. A negative address ``a`` stands for the row ``~a`` as padding, which a lookup reads, a bag leaves
out and no gradient reaches.

The address of a key is a *pair*, which is a row of a matrix: the number of its table, and then the key. The number is
negative for padding, as above. A hash of the key gives the owner.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_SQUARE = 1e290
"""Stands for the squared norm of a finite row whose squares overflow."""


class Check(NamedTuple):
    """Where a kernel reports bad input, so that the host need not wait for the answer.

    ``record`` holds three integers. The first is zero until a kernel finds something. That kernel writes its
    ``number``, the feature or table at fault and the bad value, and later kernels leave them as they are.
    """

    record: Tensor
    number: int


Reader = Callable[[Tensor, Check], tuple[Tensor, Tensor]]
"""From ids to their addresses and their rows."""


class IdRange(NamedTuple):
    """The ids of one feature, and the table that they refer to."""

    end: int
    """Where the feature's ids end. The features follow each other, and start again after the last one."""
    table_rows: int
    start: int
    """The address of its id 0."""
    padding: int
    """The padding id, or -1."""


class BagRange(NamedTuple):
    """The bags of one feature, among the ids and offsets of all."""

    first_bag: int
    bags: int
    first_id: int
    ids: int
    first_offset: int
    offsets: int
    """The number of its offsets. If there are none, its bags are of one size."""


class SplitRows(NamedTuple):
    """A matrix in two contiguous parts, which may be in different memories. The rows of ``rest`` follow the others."""

    first: Tensor
    rest: Tensor


class Bags(NamedTuple):
    """How rows are pooled. ``bounds`` has each bag's first position and its end. Without it, bags are of one size."""

    number: int
    bounds: Tensor | None
    weights: Tensor | None
    mean: bool


class Pooling(NamedTuple):
    """For each pooled id, its bag and the factor with which its row went into it. Undefined for padding."""

    bags: Tensor
    factors: Tensor


class Term(NamedTuple):
    """The gradient of some consecutive ids. ``grad`` has a row for each id, or for each bag from ``first_bag`` on."""

    ids: int
    grad: Tensor
    scale: float = 1.0
    pooling: Pooling | None = None
    first_bag: int = 0


class Unique(NamedTuple):
    """The unique addresses of a batch."""

    addresses: Tensor
    """Owner by owner, in any order within an owner. Entries past the sum of ``counts`` are undefined."""
    inverse: Tensor
    """For each address of the batch, its index in ``addresses``, or the complement of that for padding."""
    counts: Tensor
    """How many each owner has."""


class Formula(IntEnum):
    """An update of a row and its state, where ``g = sign * grad + weight_decay * row``."""

    SGD = 0
    """``row -= lr * g``."""
    ADAGRAD = 1
    """``sum += g * g``, then ``row -= lr * g / (sqrt(sum) + eps)``."""
    ROWWISE_ADAGRAD = 2
    """As Adagrad, but ``sum`` is one number, which grows by the mean of ``g * g``."""
    ADAM = 3
    """``m`` and ``v`` move towards ``g`` and ``g * g``, then ``row = row * shrink - lr * m / (sqrt(v) + eps)``."""
    AMSGRAD = 4
    """As Adam, but a third column keeps the largest ``v`` so far, and stands in for it."""
    MOMENTUM = 5
    """``buffer = rate1 * buffer + g``, then ``row -= lr * buffer``."""
    NESTEROV = 6
    """The same buffer, then ``row -= lr * (g + rate1 * buffer)``."""


class Rates(NamedTuple):
    """The numbers in a formula. Decay of the rate and corrections of bias are folded into ``lr`` and ``eps``."""

    lr: float
    weight_decay: float = 0.0
    sign: float = 1.0
    eps: float = 0.0
    rate1: float = 0.0
    """The momentum, or for Adam ``1 - beta1``, which a float32 kernel could not work out exactly."""
    rate2: float = 0.0
    shrink: float = 1.0


class Rounding(NamedTuple):
    """What the stochastic rounding of 16-bit rows depends on, besides the column: a salt, and each row's id."""

    salts: tuple[int, ...]
    """A signed 64-bit number for each target, which changes at every step. `rounding.salt` makes one."""
    first_ids: tuple[int, ...]
    """For each target, the id of its row 0."""
    id_step: int
    """Row ``r`` of target ``t`` has the id ``first_ids[t] + r * id_step``."""
    keys: Tensor | None = None
    """If given, the id of each address instead, which may be any int64."""
    overflow: Tensor | None = None
    """If given, a finite value beyond the rows' range is stored as the end of that range. The address of one such row
    is written to this tensor of one integer."""

    @classmethod
    def by_key(cls, salts: Sequence[int | None], keys: Tensor, overflow: Tensor) -> "Rounding":
        return cls(tuple([salt or 0 for salt in salts]), (0,) * len(salts), 0, keys.contiguous(), overflow)


class Target:
    """One table's shard, with its state columns. Row ``r`` has the address ``first + r * step``.

    Other owners' rows may lie between its ``rows``. The targets of one update have the same step and strides.
    """

    def __init__(self, first: int, rows: Tensor, state: tuple[Tensor, ...], step: int = 1) -> None:
        self.first = first
        self.step = step
        self.rows = rows
        self.sample = rows[:1]
        self.state = state
        columns = [column.data_ptr() for column in state]
        unused = [0] * (3 - len(state))
        self.pointers = first, first + (len(rows) - 1) * step + 1, rows.data_ptr(), *columns, *unused
        """The first address, the end, and the memory of the rows and of three columns, for a compiled kernel."""
        self.is_aligned = all(memory % 16 == 0 for memory in self.pointers[2:])


Targets = Sequence[tuple[Target, Rates]]
"""Each table with its own rates, by rising address."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which rows of `dtype` are added up."""
    return torch.float64 if dtype == torch.float64 else torch.float32
