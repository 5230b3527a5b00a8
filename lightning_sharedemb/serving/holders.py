"""A table as a model holds it: in which modules, and under which names."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharedemb.serving.manifest import RowEncoding, TableEntry
from lightning_sharedemb.serving.sources import PartSource


class WeightHolder(NamedTuple):
    """An attribute of a module that holds a table's weight."""

    module: nn.Module
    attribute: str

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.attribute)


class ServedTensors(NamedTuple):
    """The memory of a served table."""

    rows: Tensor
    keys: Tensor | None


class HeldTable(ABC):
    """The ``holders`` of a weight, by their names in a state dict. The first is that of an embedding module."""

    has_keys: bool

    def __init__(self, holders: dict[str, WeightHolder]) -> None:
        self.holders = holders
        self.name, (self.module, _) = next(iter(holders.items()))
        self.weight = self.holders[self.name].weight
        self.growable = any(getattr(holder.module, "growable", False) is True for holder in holders.values())

    @property
    def device(self) -> torch.device:
        """That of its served rows."""
        return torch.device("cpu") if self.weight.is_meta else self.weight.device

    @abstractmethod
    def hidden(self) -> AbstractContextManager[object]:
        """In the block, the model's ``state_dict`` allocates and reads none of the table."""

    @abstractmethod
    def state_names(self) -> set[str]:
        """Those that the table may still have there."""

    @abstractmethod
    def source(self, bits: int | None) -> PartSource:
        """Every rank calls it."""

    @abstractmethod
    def served(self) -> ServedTensors | None:
        """What it has in the form that :meth:`serve` gives."""

    @abstractmethod
    def serve(self, entry: TableEntry, tensors: ServedTensors) -> None:
        """Make its modules read these tensors, in place of all that they had."""

    def served_dtype(self, rows: RowEncoding) -> torch.dtype:
        """Rows stay in their bits, but get no more than the module has."""
        return rows.stored_dtype if rows.stored_dtype.itemsize < self.weight.itemsize else self.weight.dtype

    def _encoding(self, dtype: torch.dtype, bits: int | None) -> RowEncoding:
        width = self.weight.shape[1]
        if bits == 4 and width % 2:
            raise ValueError(
                f"'{self.name}' has the width {width}, and 4 bits need an even width, since two numbers share a byte."
                " Nothing was published. Use bits=8."
            )
        return RowEncoding(width, str(dtype).removeprefix("torch."), bits)

    def _is_served_already(self) -> ValueError:
        return ValueError(
            f"'{self.name}' is a served table, whose rows are quantized. Publish the model that was trained."
        )
