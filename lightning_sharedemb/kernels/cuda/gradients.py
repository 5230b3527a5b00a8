"""Kernels that add up gradients, and take their norms."""

import functools
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from lightning_sharedemb.base.streams import constant
from lightning_sharedemb.kernels import reference
from lightning_sharedemb.kernels.arguments import Check, Term
from lightning_sharedemb.kernels.cuda.hashing import (
    BLOCK,
    can_hash,
    hash_bits,
    load_address,
    representative,
    store_address,
)
from lightning_sharedemb.kernels.cuda.launch import Pointer, kernel, launch
from lightning_sharedemb.kernels.cuda.tiles import bits_for, last_not_above, pointers_to, read, report, span, tile
from lightning_sharedemb.kernels.terms import Matrix, describe

_TABLES_AT_ONCE = 32


def sum_rows(out: Tensor, inverse: Tensor, terms: Sequence[Term]) -> None:
    if torch.are_deterministic_algorithms_enabled():
        reference.sum_rows(out, inverse, terms)
    elif out.numel() and inverse.numel():
        _add_terms(out.zero_(), inverse, None, None, terms)


def coalesce(addresses: Tensor, terms: Sequence[Term], most: int) -> tuple[Tensor, Tensor]:
    """The sums lie side by side at the start. Their count stays on the device, so holes follow them up to `most`."""
    n, width, are_pairs = len(addresses), terms[0].grad.shape[1], addresses.dim() == 2
    if most and not can_hash(addresses):
        return reference.coalesce(addresses, terms, most)
    found, sums = (
        addresses.new_empty((most, *addresses.shape[1:])),
        addresses.new_empty((most, width), dtype=torch.float32),
    )
    if most:
        bits = hash_bits(n)
        count = addresses.new_zeros(1 + (1 << bits), dtype=torch.int32)  # The hash table follows: one launch for both.
        links = addresses.new_empty(n, dtype=torch.int32)
        launch(
            _number,
            n,
            BLOCK,
            sums,
            found,
            count,
            links,
            addresses,
            n,
            bits,
            are_pairs,
            width,
            BLOCK,
            tile(width, 32)[1],
        )
        _add_terms(sums, links, found, count, terms)
    return found, sums


def squared_norms(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...]) -> Tensor:
    if torch.are_deterministic_algorithms_enabled():
        return reference.squared_norms(addresses, values, firsts)
    norms = values.new_zeros(len(firsts), dtype=torch.float64)
    _square(addresses, values, firsts, norms, None, 0)
    return norms


def check_sums(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...], check: Check) -> None:
    _square(addresses, values, firsts, None, *check)


def check_finite(norms: Tensor, check: Check) -> None:
    launch(_check_finite, norms.numel(), BLOCK, norms, *check, norms.numel(), BLOCK)


def _square(
    addresses: Tensor | None,
    values: Tensor,
    firsts: tuple[int, ...],
    norms: Tensor | None,
    record: Tensor | None,
    number: int,
) -> None:
    (n, width), entries = values.shape, len(firsts)
    bits = bits_for(entries)
    arguments = values, addresses, constant(firsts, torch.int64, values.device), norms, record, number, n, entries
    launch(
        _squared_norms, n, BLOCK, *arguments, bits, min(1 << bits, _TABLES_AT_ONCE), width, BLOCK, tile(width, 32)[1]
    )


def _add_terms(out: Tensor, index: Tensor, found: Tensor | None, count: Tensor | None, terms: Sequence[Term]) -> None:
    described = describe(terms)
    rows, blocks, aligned = _by_first_block(described.pointers, described.grads[0].itemsize)
    matrix, scales = constant(rows, torch.int64, out.device), constant(described.scales, torch.float32, out.device)
    (height, width), entries = out.shape, len(rows)
    arguments = out, index, found, count, described.grads[0], matrix, scales, height, entries
    are_pairs = found is not None and found.dim() == 2
    launch(_sum_rows, blocks, 1, *arguments, bits_for(entries), are_pairs, width, BLOCK, tile(width, 32)[1], aligned)


@functools.lru_cache(256)
def _by_first_block(pointers: Matrix, itemsize: int) -> tuple[Matrix, int, bool]:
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
    return tuple(rows), blocks, aligned


@kernel("sums")
def _number(
    sums: Pointer,
    found: Pointer,
    count: Pointer,
    links: Pointer,
    addresses: Pointer,
    n: tl.int64,
    bits: tl.int32,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Give each unique address a row of `found` and of `sums`, which is cleared.

    The link of its representative is that row. The other positions get `-2 - representative`, which is -1 for padding.
    """
    i = span(BLOCK)
    address, key = load_address(addresses, i, i < n, PAIRS)
    stands_for = representative(count + 1, bits, addresses, i, address >= 0, PAIRS)
    is_new = stands_for == i
    new = tl.sum(is_new.to(tl.int32))
    start = tl.atomic_add(count, new, sem="relaxed").to(tl.int64)
    row = start + tl.cumsum(is_new.to(tl.int32), 0) - 1
    store_address(found, row, address, key, is_new, PAIRS)
    tl.store(links + i, tl.where(is_new, row, -2 - stands_for), i < n)
    place = tl.arange(0, BLOCK)[:, None]
    for left in range(0, WIDTH, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        tl.store(sums + (start + place) * WIDTH + column, 0.0, (place < new) & (column < WIDTH))


@kernel("out")
def _sum_rows(
    out: Pointer,
    index: Pointer,
    found: Pointer,
    count: Pointer,
    like: Pointer,
    terms: Pointer,
    scales: Pointer,
    height: tl.int64,
    entries: tl.int32,
    BITS: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """`index` has each id's row of `out`. With `found` it has links, and entries past the `count` become holes."""
    block = tl.program_id(0).to(tl.int64)
    number = last_not_above(terms, entries, block, 9, BITS)
    term = terms + number * 9
    k = (block - tl.load(term)) * BLOCK + tl.arange(0, BLOCK)
    i, inside = tl.load(term + 1) + k, k < tl.load(term + 2)
    row = tl.load(index + i, inside, other=-1).to(tl.int64)
    if found is not None:
        row = tl.where(row < -1, tl.load(index - 2 - row, row < -1, other=-1), row)
        store_address(found, i, -1, -1, inside & (i >= tl.load(count)) & (i < height), PAIRS)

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
    values: Pointer,
    addresses: Pointer,
    firsts: Pointer,
    norms: Pointer,
    record: Pointer,
    number: tl.int64,
    n: tl.int64,
    entries: tl.int32,
    BITS: tl.constexpr,
    TABLES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add to `norms`, or else report to `record`.

    A block sums its rows by table first, since an atomic for each row would queue on the few norms.
    """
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
    if norms is None:
        report(record, number, ~(of_row < float("inf")), table_of, table_of, BLOCK)
    else:
        for first_table in range(0, 1 << BITS, TABLES):
            table = first_table + tl.arange(0, TABLES)
            of_table = tl.sum(tl.where(table_of[:, None] == table[None, :], of_row[:, None], 0), 0)
            tl.atomic_add(norms + table, of_table, (table < entries) & (of_table != 0), sem="relaxed")


@kernel()
def _check_finite(norms: Pointer, record: Pointer, number: tl.int64, n: tl.int64, BLOCK: tl.constexpr) -> None:
    i = span(BLOCK)
    report(record, number, ~(tl.load(norms + i, i < n, other=0) < float("inf")), i, i, BLOCK)
