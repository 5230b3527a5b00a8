"""Kernels that add up gradients, and take their norms."""

import functools
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.base.buffers import constant
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import Check, Term
from lightning_sharedemb.kernels.cuda.hashing import BLOCK, can_hash, hash_bits, representative
from lightning_sharedemb.kernels.cuda.launch import Pointer, kernel, launch
from lightning_sharedemb.kernels.cuda.tiles import bits_for, last_not_above, pointers_to, read, report, span, tile
from lightning_sharedemb.kernels.terms import describe

_TABLES_AT_ONCE = 32


def sum_rows(out: Tensor, inverse: Tensor, terms: Sequence[Term]) -> None:
    if torch.are_deterministic_algorithms_enabled():
        reference.sum_rows(out, inverse, terms)
    elif out.numel() and inverse.numel():
        _add_terms(out.zero_(), inverse, None, terms, 0)


def coalesce(addresses: Tensor, terms: Sequence[Term]) -> tuple[Tensor, Tensor]:
    n, width = addresses.numel(), terms[0].grad.shape[1]
    if n == 0:
        return addresses.new_empty(0), addresses.new_empty((0, width), dtype=torch.float32)
    if not can_hash(addresses):
        return reference.coalesce(addresses, terms)
    bits = hash_bits(n)
    # The hash table follows the sums, so one launch clears both.
    sums = addresses.new_zeros((n + (1 << bits) // width + 1, width), dtype=torch.float32)
    found = torch.empty_like(addresses)
    _add_terms(sums, addresses, found, terms, bits)
    return found, sums[:n]


def squared_norms(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...]) -> Tensor:
    if torch.are_deterministic_algorithms_enabled():
        return reference.squared_norms(addresses, values, firsts)
    n, width = values.shape
    entries = len(firsts)
    norms = values.new_zeros(entries, dtype=torch.float64)
    bits = bits_for(entries)
    arguments = norms, addresses, values, constant(firsts, torch.int64, values.device), n, entries, bits
    launch(_squared_norms, n, BLOCK, *arguments, min(1 << bits, _TABLES_AT_ONCE), width, BLOCK, tile(width, 32)[1])
    return norms


def check_finite(norms: Tensor, check: Check) -> None:
    launch(_check_finite, norms.numel(), BLOCK, norms, *check, norms.numel(), BLOCK)


def _add_terms(out: Tensor, index: Tensor, found: Tensor | None, terms: Sequence[Term], bits: int) -> None:
    described = describe(terms)
    matrix, blocks, aligned = _by_first_block(described.pointers, described.grads[0].itemsize, out.device)
    scales = constant(described.scales, torch.float32, out.device)
    entries = len(described.scales)
    width = out.shape[1]
    arguments = out, index, found, described.grads[0], matrix, scales, index.numel(), entries, bits
    launch(_sum_rows, blocks, 1, *arguments, bits_for(entries), width, BLOCK, tile(width, 32)[1], aligned)


@functools.lru_cache(256)
def _by_first_block(
    pointers: tuple[tuple[int, ...], ...], itemsize: int, device: torch.device
) -> tuple[Tensor, int, bool]:
    """The terms, each led by the number of the first program that works on it, and the number of programs.

    Also whether every row of their gradients starts on a multiple of 16 bytes.
    """
    rows = []
    blocks = 0
    aligned = True
    for term in pointers:
        _, ids, memory, _, stride, *_ = term
        rows.append((blocks, *term))
        blocks += -(-ids // BLOCK)
        if memory % 16 or stride * itemsize % 16:
            aligned = False
    return constant(tuple(rows), torch.int64, device), blocks, aligned


@kernel("out")
def _sum_rows(
    out: Pointer,
    index: Pointer,
    found: Pointer,
    like: Pointer,
    terms: Pointer,
    scales: Pointer,
    n: tl.int64,
    entries: tl.int32,
    bits: tl.int32,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`index` has each id's row of `out`. With `found` it has addresses, and each goes to its representative's row."""
    block = tl.program_id(0).to(tl.int64)
    number = last_not_above(terms, entries, block, 9, BITS)
    term = terms + number * 9
    k = (block - tl.load(term)) * BLOCK + tl.arange(0, BLOCK)
    i, inside = tl.load(term + 1) + k, k < tl.load(term + 2)
    row = tl.load(index + i, inside, other=-1)
    if found is not None:
        stands_for = representative((out + n * WIDTH).to(tl.pointer_type(tl.int32)), bits, index, i, row >= 0)
        tl.store(found + i, tl.where(stands_for == i, row, -1), inside)
        row = stands_for

    bags, factors = tl.load(term + 6), tl.load(term + 7)
    pooled = tl.where(row >= 0, bags, 0) != 0
    bag = tl.load(bags.to(tl.pointer_type(tl.int64)) + k, pooled, other=0) - tl.load(term + 8)
    factor = tl.load(factors.to(tl.pointer_type(tl.float32)) + k, pooled, other=1) * tl.load(scales + number)
    source = tl.where(pooled, bag, k)
    wanted = (row >= 0) & (source >= 0) & (source < tl.load(term + 4))  # bad offsets may leave an id in no bag
    row_bytes = tl.load(term + 5) * (like.dtype.element_ty.primitive_bitwidth // 8)
    grad = pointers_to(like, tl.load(term + 3) + source[:, None] * row_bytes, ALIGNED)
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        mask = wanted[:, None] & (column < WIDTH)
        values = read(grad + column, mask) * factor[:, None]
        tl.atomic_add(out + row[:, None] * WIDTH + column, values, mask, sem="relaxed")


@kernel("values")
def _squared_norms(
    norms: Pointer,
    addresses: Pointer,
    values: Pointer,
    firsts: Pointer,
    n: tl.int64,
    entries: tl.int32,
    BITS: tl.constexpr,
    TABLES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A block sums its rows by table first, since an atomic for each row would queue on the few norms."""
    i = span(BLOCK)
    address = tl.where(i < n, i, -1)
    if addresses is not None:
        address = tl.load(addresses + i, i < n, other=-1)
    squares = tl.zeros([BLOCK, COLUMNS], tl.float64)
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        wide = read(values + i[:, None] * WIDTH + column, (address[:, None] >= 0) & (column < WIDTH)).to(tl.float64)
        squares += wide * wide
    of_row, table_of = tl.sum(squares, 1), last_not_above(firsts, entries, address, 1, BITS)
    for first_table in range(0, 1 << BITS, TABLES):
        table = first_table + tl.arange(0, TABLES)
        of_table = tl.sum(tl.where(table_of[:, None] == table[None, :], of_row[:, None], 0), 0)
        tl.atomic_add(norms + table, of_table, (table < entries) & (of_table != 0), sem="relaxed")


@kernel()
def _check_finite(norms: Pointer, record: Pointer, number: tl.int64, n: tl.int64, BLOCK: tl.constexpr) -> None:
    i = span(BLOCK)
    report(record, number, ~(tl.load(norms + i, i < n, other=0) < float("inf")), i, i, BLOCK)
