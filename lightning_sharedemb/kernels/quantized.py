"""Rows of 8 or 4 bits, in the layout of torch's quantized embeddings.

A packed row is its codes, then a scale, then a bias, and a number is ``code * scale + bias``. With 8 bits those two are
float32. With 4 bits they are float16, and the low half of a byte comes first.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_sharedemb.base import torch_compat

LARGEST = {8: torch.finfo(torch.float32).max / 2, 4: torch.finfo(torch.float16).max}
"""By bits, the size of number up to which every row has a finite scale and bias."""
_FLOAT_BYTES = {8: 4, 4: 2}
"""By bits, those of a scale or a bias."""


def _by_upper_half(integers: str, floats: str) -> Tensor:
    """For each upper half of a float's bits: its value with a lower half of zero, and what each unit of that adds."""
    half = 4 * np.dtype(floats).itemsize
    bits = (np.arange(1 << half)[:, None] << half | np.arange(2)).astype(integers)
    values = torch.from_numpy(bits.view(floats)).float()
    return torch.stack([values[:, 0], values[:, 1] - values[:, 0]], 1)


# ONNX cannot view bytes as floats, so an exported graph looks them up.
_FLOATS = {8: _by_upper_half("u4", "f4"), 4: _by_upper_half("u2", "f2")}
_CODES_OF_BYTE = torch.tensor([[byte & 15, byte >> 4] for byte in range(256)], dtype=torch.float32, device="cpu")


def packed_width(width: int, bits: int) -> int:
    return width * bits // 8 + 2 * _FLOAT_BYTES[bits]


def pack(rows: Tensor, bits: int) -> Tensor:
    """Of 2-D rows on the CPU."""
    operators = torch.ops.quantized
    operator = operators.embedding_bag_byte_prepack if bits == 8 else operators.embedding_bag_4bit_prepack
    return operator(rows.float().contiguous())


def has_operators(packed: Tensor) -> bool:
    """Whether torch's quantized operators can be used. They need a CPU, and ONNX has none of them."""
    return packed.is_cpu and not torch_compat.is_recording()


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The float32 rows, along the last dimension."""
    if has_operators(packed):
        operators = torch.ops.quantized
        operator = operators.embedding_bag_byte_unpack if bits == 8 else operators.embedding_bag_4bit_unpack
        if packed.dim() == 2:
            return operator.default(packed.contiguous())
        rows = operator.default(packed.reshape(-1, packed.shape[-1]).contiguous())
        return rows.view(*packed.shape[:-1], rows.shape[1])
    end = -2 * _FLOAT_BYTES[bits]
    codes, halves = packed[..., :end], packed[..., end:].long()
    if bits == 8:
        codes, halves = codes.float(), halves[..., ::2] + 256 * halves[..., 1::2]
    else:
        codes = F.embedding(codes.long(), _CODES_OF_BYTE.to(packed.device)).flatten(-2)
    upper = F.embedding(halves[..., 1::2], _FLOATS[bits].to(packed.device))
    floats = upper[..., 0] + upper[..., 1] * halves[..., ::2].float()
    return codes * floats[..., :1] + floats[..., 1:]


def sum_bags(packed: Tensor, bits: int, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """In float32, where it :func:`has_operators`. The offsets must have been checked, and all tensors be contiguous."""
    operators = torch.ops.quantized
    operator = (
        operators.embedding_bag_byte_rowwise_offsets if bits == 8 else operators.embedding_bag_4bit_rowwise_offsets
    )
    return operator.default(packed, ids, offsets, False, 0, False, weights)
