"""The CRC-32 of bytes whose pieces are read or written in any order, by any process.

It is the XOR of a term for each piece, which depends only on the piece's own CRC and on how many bytes follow it.
Python's zlib does not offer that arithmetic.

>>> import zlib
>>> term(zlib.crc32(b"shared"), 3) ^ term(zlib.crc32(b"emb"), 0) == zlib.crc32(b"sharedemb")
True
"""

import functools
import operator
import zlib
from collections.abc import Iterable, Sequence
from typing import IO

# Polynomials over GF(2), with x^0 in the highest of 32 bits.
_MODULUS = 0xEDB88320
_X_TO_THE_8 = 1 << 23
_READ_BYTES = 1 << 19  # stays in the cache from the read to the sum


def term(crc: int, bytes_after: int) -> int:
    """Return what a piece with this ``crc`` adds to the CRC of the whole."""
    for bit in range(bytes_after.bit_length()):
        if bytes_after >> bit & 1:
            crc = _multiply(crc, _factor(bit))
    return crc


def add_up(terms_by_rank: Iterable[Sequence[int]]) -> list[int]:
    """Return several CRCs, from each rank's terms of them."""
    return [functools.reduce(operator.xor, terms) for terms in zip(*terms_by_rank)]


def read(file: IO[bytes], span: range, crc: int = 0) -> int:
    """Return the CRC of some bytes of a file, continued from ``crc``."""
    file.seek(span.start)
    for start in span[::_READ_BYTES]:
        crc = zlib.crc32(file.read(min(_READ_BYTES, span.stop - start)), crc)
    return crc


@functools.cache
def _factor(bit: int) -> int:
    """What ``2**bit`` further bytes multiply a CRC by."""
    if bit == 0:
        return _X_TO_THE_8
    return _multiply(_factor(bit - 1), _factor(bit - 1))


def _multiply(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if first >> bit & 1:
            product ^= second
        if second & 1:
            second = (second >> 1) ^ _MODULUS
        else:
            second >>= 1
    return product
