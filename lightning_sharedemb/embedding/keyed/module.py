"""The keyed embedding module that users build."""

import os
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.embedding import search
from lightning_sharedemb.embedding.features import Input
from lightning_sharedemb.embedding.initializer import draw_seed
from lightning_sharedemb.embedding.keyed import reading, state
from lightning_sharedemb.embedding.keyed.search import nearest
from lightning_sharedemb.embedding.keyed.shard import Kind
from lightning_sharedemb.embedding.keyed.table import Options
from lightning_sharedemb.embedding.keyed.weight import KeyedWeight
from lightning_sharedemb.embedding.lookup import look_up_one
from lightning_sharedemb.storage import vectors


class KeyedEmbedding(nn.Module):
    """A sparse table with a row for every int64, of which only the trained ones are stored.

    A key without a row reads a first value that depends only on the key and the table's seed, so a lookup never changes
    the table. ``SharedEmbeddingStrategy`` shards and trains it. Outside a run, it serves lookups in one process.

    Args:
        embedding_dim: The width of a row.
        init_std: First values are drawn from N(0, ``init_std``).
        admit_after: A key gets its row only after so many steps with a gradient, which are dropped.
        evict_after: A key is forgotten after so many steps without a gradient.
        optimizer: Builds the table's own optimizer, as for a ``SharedEmbedding``.
        dtype: The type of the rows.

    >>> users = KeyedEmbedding(8)
    >>> users(torch.tensor([-5, 2**62])).shape, len(users)
    (torch.Size([2, 8]), 0)
    """

    weight: KeyedWeight
    # What the strategy and a collection ask of any embedding.
    sparse, padding_idx, max_norm, scale_grad_by_freq = True, None, None, False

    def __init__(
        self,
        embedding_dim: int,
        *,
        init_std: float = 0.01,
        admit_after: int = 0,
        evict_after: int | None = None,
        optimizer: Callable[[list[nn.Parameter]], Any] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.get_default_dtype()
        _check_count("embedding_dim", embedding_dim, 1)
        _check_count("admit_after", admit_after, 0)
        if evict_after is not None:
            _check_count("evict_after", evict_after, 1)
        if not 0 <= init_std < float("inf"):
            raise ValueError(f"init_std={init_std} is no standard deviation. Give a finite number, 0 or more.")
        if dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            raise TypeError(f"A table holds floating-point numbers, not {dtype}. Pass, say, dtype=torch.float32.")
        if optimizer is not None and not callable(optimizer):
            raise TypeError(f"optimizer must be a function, not {type(optimizer).__name__}. Use functools.partial.")
        self.embedding_dim = int(embedding_dim)
        self.optimizer = optimizer
        options = Options(self.embedding_dim, float(init_std), int(admit_after), evict_after and int(evict_after))
        self.weight = KeyedWeight.of(options, draw_seed(), torch.empty(0, dtype=dtype, device="cpu"))

    @property
    def init_std(self) -> float:
        return self.weight.table.options.init_std

    @property
    def admit_after(self) -> int:
        return self.weight.table.options.admit_after

    @property
    def evict_after(self) -> int | None:
        return self.weight.table.options.evict_after

    @torch.compiler.disable
    @override
    def forward(self, keys: Tensor) -> Tensor:
        """The rows of ``keys``, which may have any shape."""
        _check_keys(keys)
        return look_up_one(self.weight.feature(), Input(keys))

    @torch.compiler.disable
    def bag(
        self,
        keys: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
    ) -> Tensor:
        """Pool the rows of ``keys``, as ``nn.EmbeddingBag`` does."""
        _check_keys(keys)
        given = Input(keys, offsets, per_sample_weights, include_last_offset)
        return look_up_one(self.weight.feature(mode=mode), given)

    def keys(self) -> Tensor:
        """The keys that have a row, in rising order, on the CPU."""
        return reading.sorted_keys(self.weight.table)

    def __len__(self) -> int:
        return sum(reading.counts(self.weight.table))

    def __bool__(self) -> bool:
        """A module is true even when it is empty, or ``table or other`` would pass over a new table."""
        return True

    def nearest(
        self, queries: Tensor, k: int = 10, *, metric: str = "cosine", exclude: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The scores and keys of the ``k`` stored rows nearest to each query, as in ``SharedEmbedding.nearest``."""
        with torch.no_grad():
            queries = torch.as_tensor(queries)
            queries = queries if queries.is_floating_point() else self(queries)
            search.check_arguments(queries, self.embedding_dim, len(self), k, metric)
            shape, flat = queries.shape[:-1], queries.reshape(-1, self.embedding_dim)
            scores, keys = nearest(self.weight.table, flat, k, metric, search.excluded_ids(exclude, shape))
        return scores.view(*shape, k), keys.view(*shape, k)

    def save_vectors(self, path: str | os.PathLike[str], tokens: Sequence[str] | None = None) -> None:
        """Stream the stored rows to a file, in the order of :meth:`keys`, as ``SharedEmbedding.save_vectors`` does.

        A row is named by its key, unless ``tokens`` has a name for each. While the table is sharded, every rank must
        call it, and rank 0 writes.
        """
        table = self.weight.table
        control, where = table.group.control, Point.SAVE_VECTORS.of(repr(table.name))
        with control.together():
            control.barrier(where)
            if control.rank == 0:
                keys = self.keys()
                chunks = reading.values(table, Kind.STORED, table.group.shard.stored.payload, keys)
                vectors.write_vectors(path, tokens, len(keys), table.width, table.dtype, chunks, keys.numpy())
            control.barrier(where)

    @override
    def extra_repr(self) -> str:
        lifetime = f"admit_after={self.admit_after}, evict_after={self.evict_after}"
        return f"{self.embedding_dim}, init_std={self.init_std}, {lifetime}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "A KeyedEmbedding cannot be scripted. Look the rows up first, and script the rest of the model."
        )

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        current = torch_compat.own_parameters(self).get("weight") if name == "weight" else None
        if current is not None and value is not current:
            is_alike = isinstance(value, KeyedWeight) and value.shape == current.shape
            if not is_alike or current.table.in_run:
                raise ValueError(
                    "The weight of a KeyedEmbedding can only become that of another one of the same width, before a"
                    " run. To set its rows, use `load_state_dict`."
                )
        super().__setattr__(name, value)

    @override
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with torch_compat.without_parameter(self, "weight"):
            super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in state.state_of(self.weight.table).items()})

    @override
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        table, own = self.weight.table, {prefix + name: name for name in state.ALL_NAMES}
        rest = {key: value for key, value in state_dict.items() if key not in own}
        with torch_compat.without_parameter(self, "weight"):
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        given = {name: state_dict[key] for key, name in own.items() if key in state_dict}
        missing_keys += [key for key in own if key not in state_dict]
        if not given:
            return
        try:
            if not {"keys", "weight"} <= given.keys():
                raise ValueError("It needs `keys` and `weight`. For a table that had ids, add `torch.arange(rows)`.")
            contents = state.contents_of(table, given)
        except ValueError as error:
            error_msgs.append(f"The state of the KeyedEmbedding '{prefix.removesuffix('.')}' does not fit. {error}")
        else:
            table.load(contents)


def _check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name}={value!r} must be an integer, {least} or more.")


def _check_keys(keys: Tensor) -> None:
    if not isinstance(keys, Tensor) or keys.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            f"A KeyedEmbedding got keys of type {getattr(keys, 'dtype', type(keys).__name__)}. Pass a tensor of int64,"
            " and keep the keys in that type from the start, since floats round large ones together. For uint64, use"
            " `keys.view(torch.int64)`."
        )
