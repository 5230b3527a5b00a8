"""What a view gives to code that wants its memory, and that may not change it."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat


class ReadOnlyStorage(torch.UntypedStorage):
    """A sharded table's storage. A write to it would be lost, or would be made once by each rank."""

    address: int

    @classmethod
    def of(cls, lent: Tensor) -> torch.UntypedStorage:
        """For a tensor whose storage no other has."""
        storage = lent.untyped_storage()
        vars(storage)["address"] = storage.data_ptr()
        storage.__class__ = cls
        torch_compat.forbid_writes(lent)
        return storage

    @override
    def data_ptr(self) -> int:
        return self.address

    @override
    def clone(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(self.nbytes(), device=self.device).copy_(self)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "The storage of a sharded table can only be read. Write through the tensor on every rank, with `copy_` or"
            " another operation in place."
        )

    fill_ = copy_ = resize_ = byteswap = share_memory_ = __setitem__ = _refuse
