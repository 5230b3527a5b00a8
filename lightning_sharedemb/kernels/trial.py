"""Check a version of the kernels on a tiny table, before it is trusted with a user's."""

from contextlib import nullcontext
from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.kernels import buffers, reference
from lightning_sharedemb.kernels.arguments import BagRange, Bags, Check, Formula, IdRange, Rates, Target, Term

_ROWS, _WIDTH, _IDS = 12, 8, 300


def compare_with_reference(kernels: ModuleType, device: torch.device, on_host: bool = False) -> None:
    """Raise if a step differs. It draws no random numbers, and leaves the caller's modes as they are."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        first = torch.linspace(-1, 1, 2 * _ROWS * _WIDTH, dtype=torch.float32, device="cpu").view(2, _ROWS, _WIDTH)
        first[1] = 1
        expected = _step(reference, first.device, *first.clone())
        memory = buffers.allocate_pages(first.shape, first.dtype).copy_(first) if on_host else first.to(device)
        with buffers.pinned(memory) if on_host else nullcontext():
            found = {name: value.cpu() for name, value in _step(kernels, device, *memory).items()}  # which waits
    for name, value in expected.items():
        if not torch.allclose(found[name], value, rtol=1e-4, atol=1e-4):
            raise ArithmeticError(f"its {name} differ from torch's")


def _step(kernels: ModuleType, device: torch.device, table: Tensor, state: Tensor) -> dict[str, Tensor]:
    """Every kernel once, for two tables with padding."""
    ids, half = torch.arange(_IDS, device=device) ** 2 % 11 % 6, _ROWS // 2
    check = Check(torch.zeros(3, dtype=torch.int64, device=device), 1)
    ranges = IdRange(1, half, 0, 0, 1), IdRange(2, half, half, 0, -1)
    addresses, rows = kernels.look_up(table, ids, ranges, 1, _ROWS, check)

    offsets = torch.arange(5, device=device) ** 3
    bounds = kernels.bound_bags(addresses, offsets, (BagRange(0, 5, 0, _IDS, 0, 5),), check)
    pooled, shares = kernels.pool(table, addresses, Bags(5, bounds, None, True))
    distinct, inverse, counts = kernels.distinct(addresses, 2, half)
    fetched = kernels.gather(kernels.gather(table, distinct[: int(counts.sum())], 0), inverse, 0)

    touched, sums = kernels.fold(addresses.repeat(2), [Term(_IDS, rows, 0.01), Term(_IDS, pooled, 0.5, shares)])
    norms = kernels.squared_norms(touched, sums, (0, half))
    kernels.check_finite(norms, check)
    targets = [(Target(n * half, table.split(half)[n], (state.split(half)[n],)), Rates(0.5 + n)) for n in range(2)]
    kernels.update(Formula.ADAGRAD, touched, sums, targets, check.record)

    kernels.locate(ids + 2, (IdRange(1, 7, 0, 0, -1),), 2, half, check)
    results = {"rows": rows, "bags": pooled, "fetched rows": fetched, "norms": norms}
    return {**results, "updated rows": table, "sums of squares": state, "reports of a bad id": check.record}
