"""Kernels on ids and offsets alone. They move a small fraction of the bytes that rows do, and run on one thread.

numba's disk cache only notices changes to a kernel's own file: after editing this one, delete `__pycache__`.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels.arguments import BagRange, Check, IdRange
from lightning_sharedemb.kernels.cpu.jit import Memory, integers, jit, report
from lightning_sharedemb.kernels.cpu.launch import matrix, memory


def locate(ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
    return locate_in(ids, matrix(ranges), check)


def locate_in(ids: Tensor, ranges: np.ndarray, check: Check) -> Tensor:
    n = ids.numel()
    out = buffers.empty((n,), torch.int64, buffers.CPU)
    _locate(out.data_ptr(), memory(ids), n, ranges, memory(check.record), check.number)
    return out


def bound_bags(addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
    out = buffers.empty((ranges[-1].first_bag + ranges[-1].bags, 2), torch.int64, "cpu")
    _bound_bags(out.data_ptr(), memory(addresses), memory(offsets), matrix(ranges), memory(check.record), check.number)
    return out


@jit
def _locate(out_at: Memory, ids_at: Memory, n: int, ranges: np.ndarray, record_at: Memory, number: int) -> None:
    out, ids, own = integers(out_at), integers(ids_at), integers(np.int64(ranges.ctypes.data))
    feature, period = 0, 0
    end = n if len(ranges) == 1 else own[0]
    for i in range(n):
        while i >= end:
            feature += 1
            if feature == len(ranges):
                feature, period = 0, end
            end = period + own[4 * feature]
        key, table_rows, start, padding = ids[i], own[4 * feature + 1], own[4 * feature + 2], own[4 * feature + 3]
        if not 0 <= key < table_rows:
            report(record_at, number, feature, key)
            out[i] = -1
            continue
        out[i] = ~(start + key) if key == padding else start + key


@jit
def _bound_bags(
    out_at: Memory, addresses_at: Memory, offsets_at: Memory, ranges: np.ndarray, record_at: Memory, number: int
) -> None:
    out, addresses, offsets = integers(out_at), integers(addresses_at), integers(offsets_at)
    for feature in range(len(ranges)):
        first_bag, bags, first_id, ids, first_offset, offset_count = ranges[feature]
        size, stop = ids // max(bags, 1), ids
        for bag in range(bags):
            start, stop = bag * size, (bag + 1) * size
            if offset_count:
                start = offsets[first_offset + bag]
                stop = offsets[first_offset + bag + 1] if bag + 1 < offset_count else ids
            if not 0 <= start <= stop <= ids or (bag == 0 and start != 0):
                report(record_at, number, feature, start)
                start = stop = 0
            out[2 * (first_bag + bag)], out[2 * (first_bag + bag) + 1] = first_id + start, first_id + stop
        for i in range(stop, ids):
            addresses[first_id + i] = -1
