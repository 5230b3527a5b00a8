"""Check a version of the kernels on a tiny table, before it is trusted with a user's."""

from contextlib import ExitStack
from types import ModuleType

import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import BagRange, Bags, Check, Formula, IdRange, Rates, Rounding, Target, Term

_ROWS = 12
_WIDTH = 8
_IDS = 300


def compare_with_reference(
    kernels: ModuleType, device: torch.device, on_host: bool = False, storage: torch.dtype | None = None
) -> None:
    """Raise if a step differs. It draws no random numbers, and leaves the caller's modes as they are.

    With `storage`, it tries the kernels that convert rows of that 16-bit dtype.
    """
    step = _step if storage is None else _rounded_step
    tolerance = 1e-4 if storage is None else 0.0
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        first = torch.linspace(-1, 1, 2 * _ROWS * _WIDTH, dtype=torch.float32, device="cpu").view(2, _ROWS, _WIDTH)
        first[1] = 1  # so `first` has a table, and then ones
        first = first.to(storage or first.dtype)
        expected = step(reference, first.device, *first.clone())
        with ExitStack() as stack:
            if on_host:
                memory = buffers.allocate_pages(first.shape, first.dtype).copy_(first)
                stack.enter_context(buffers.pinned(memory))
            else:
                memory = first.to(device)
            found = {name: value.cpu() for name, value in step(kernels, device, *memory).items()}  # which waits
    for name, value in expected.items():
        if not torch.allclose(found[name], value, rtol=tolerance, atol=tolerance):
            raise ArithmeticError(f"its {name} differ from torch's")


def _step(kernels: ModuleType, device: torch.device, table: Tensor, state: Tensor) -> dict[str, Tensor]:
    """Every kernel once, for two tables with padding."""
    half = _ROWS // 2
    ids = torch.arange(_IDS, device=device) ** 2 % 11 % half
    check = Check(torch.zeros(3, dtype=torch.int64, device=device), 1)
    ranges = (
        IdRange(end=1, table_rows=half, start=0, padding=1),
        IdRange(end=2, table_rows=half, start=half, padding=-1),
    )
    addresses, rows = kernels.look_up(table, ids, ranges, check, table.dtype)

    offsets = torch.arange(5, device=device) ** 3
    bag_range = BagRange(first_bag=0, bags=5, first_id=0, ids=_IDS, first_offset=0, offsets=5)
    bounds = kernels.bound_bags(addresses, offsets, (bag_range,), check)
    pooled, pooling = kernels.pool(table, addresses, Bags(5, bounds, weights=None, mean=True), table.dtype)
    unique, inverse, counts = kernels.unique(addresses, 2, 0)
    unique_rows, fetched = torch.empty_like(rows[: int(counts.sum())]), torch.empty_like(rows)
    kernels.gather_into(unique_rows, table, unique[: len(unique_rows)], 1)
    kernels.gather_into(fetched, unique_rows, inverse, 1)

    touched, sums = kernels.coalesce(
        addresses.repeat(2), [Term(_IDS, rows, 0.01), Term(_IDS, pooled, 0.5, pooling)], _ROWS
    )
    norms = kernels.squared_norms(touched, sums, (0, half))
    kernels.check_finite(norms, check)
    targets = [
        (Target(0, table[:half], (state[:half],)), Rates(lr=0.5, rate1=0.5)),
        (Target(half, table[half:], (state[half:],)), Rates(lr=1.5, rate1=0.25)),
    ]
    kernels.update(Formula.ADAGRAD, touched, sums, targets, check.record, None, None)
    every_row = torch.arange(_ROWS, device=device)
    places = (every_row % 3 - 1) * every_row
    kernels.update(Formula.NESTEROV, every_row, rows, targets, check.record, None, places.clamp(min=-1))

    too_small = IdRange(end=1, table_rows=7, start=0, padding=-1)
    kernels.locate(ids + 2, (too_small,), check)
    results = {"rows": rows, "bags": pooled, "fetched rows": fetched, "norms": norms}
    return {**results, "updated rows": table, "sums of squares": state, "reports of a bad id": check.record}


def _rounded_step(kernels: ModuleType, device: torch.device, table: Tensor, ones: Tensor) -> dict[str, Tensor]:
    """Every kernel that converts 16-bit rows. The arithmetic is exact, so all versions give the same bits."""
    ids = torch.arange(_ROWS, device=device) * 5 % _ROWS
    check = Check(torch.zeros(3, dtype=torch.int64, device=device), 1)
    id_range = IdRange(end=1, table_rows=_ROWS, start=0, padding=-1)
    addresses, rows = kernels.look_up(table, ids, (id_range,), check, torch.float32)
    kernels.gather_into(fetched := torch.empty_like(rows), table, addresses, 1)
    pooled, _ = kernels.pool(table, addresses, Bags(_ROWS // 2, bounds=None, weights=None, mean=True), torch.float32)

    targets = [(Target(0, table, ()), Rates(1 / 8)), (Target(_ROWS, ones, ()), Rates(1 / 512))]
    rounding = Rounding(salts=(-(2**62), 2**40), first_ids=(1, 2**33), id_step=3, overflow=ids.new_full((1,), -1))
    kernels.update(Formula.SGD, torch.cat([ids, ids + _ROWS]), rows.repeat(2, 1), targets, check.record, rounding, None)
    results = {"widened rows": rows, "fetched rows": fetched, "bags": pooled}
    return {**results, "rounded rows": table, "rounded small steps": ones}
