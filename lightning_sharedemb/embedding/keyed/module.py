"""The keyed embedding module that users build."""

import os
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled, uncompiled
from lightning_sharedemb.embedding.base import TableModule, check_function, save_sharded, unsupported_dtype
from lightning_sharedemb.embedding.keyed.plain import PlainKeys
from lightning_sharedemb.embedding.module import can_trace
from lightning_sharedemb.files import vectors
from lightning_sharedemb.queries import search
from lightning_sharedemb.queries.keyed.search import in_sorted, in_table, nearest
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.initializer import block_rows, draw_seed
from lightning_sharedemb.store.keyed import reading
from lightning_sharedemb.store.precision import checked_storage_dtype
from lightning_sharedemb.table import whole
from lightning_sharedemb.table.features import ID_DTYPES, Input, remedy_for, type_of
from lightning_sharedemb.table.keyed.state import ALL_NAMES, OPTIONAL_NAME, contents_of
from lightning_sharedemb.table.keyed.table import Options
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.weight.keyed import state_dict as keyed_state
from lightning_sharedemb.weight.keyed.weight import KeyedWeight

PLAIN_KEYS = "plain_keys"


class KeyedEmbedding(TableModule):
    """A sparse table with a row for every int64, of which only the trained ones are stored.

    A key without a row reads a first value that depends only on the key and the table's seed, so a lookup never changes
    the table. ``SharedEmbeddingStrategy`` shards and trains it. Outside a run, it serves lookups in one process.

    Args:
        embedding_dim: The width of a row.
        init_std: First values are drawn from N(0, ``init_std``). A state that is loaded brings its own.
        admit_after: A key gets its row only after so many steps with a gradient, which are dropped.
        evict_after: A key is forgotten after so many steps without a gradient.
        optimizer: Builds the table's own optimizer, as for a ``SharedEmbedding``.
        dtype: The type of the rows, their gradient and their optimizer state.
        storage_dtype: ``torch.bfloat16`` or ``torch.float16``, to store the rows in 16 bits, as a ``SharedEmbedding``
            does.

    >>> users = KeyedEmbedding(8)
    >>> users(torch.tensor([-5, 2**62])).shape, len(users)
    (torch.Size([2, 8]), 0)
    """

    weight: KeyedWeight
    # What the strategy and a collection ask of any embedding.
    sparse = True
    padding_idx = None
    max_norm = None
    scale_grad_by_freq = False

    def __init__(
        self,
        embedding_dim: int,
        *,
        init_std: float = 0.01,
        admit_after: int = 0,
        evict_after: int | None = None,
        optimizer: Callable[[list[nn.Parameter]], Any] | None = None,
        dtype: torch.dtype | None = None,
        storage_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.get_default_dtype()
        _check_count("embedding_dim", embedding_dim, 1)
        _check_count("admit_after", admit_after, 0)
        if evict_after is not None:
            _check_count("evict_after", evict_after, 1)
        if dtype not in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            raise unsupported_dtype(dtype)
        check_function("optimizer", optimizer)
        storage_dtype = checked_storage_dtype(storage_dtype, dtype)
        seed = draw_seed()
        self.embedding_dim = int(embedding_dim)
        self.optimizer = optimizer
        self._init_precision(storage_dtype, seed)
        options = Options(
            width=self.embedding_dim,
            init_std=float(init_std),
            admit_after=int(admit_after),
            evict_after=None if evict_after is None else int(evict_after),
            storage_dtype=storage_dtype,
        )
        options.check()
        self.weight = KeyedWeight.of(options, seed, torch.empty(0, dtype=dtype, device="cpu"))

    @property
    def init_std(self) -> float:
        return options_of(self).init_std

    @property
    def admit_after(self) -> int:
        return options_of(self).admit_after

    @property
    def evict_after(self) -> int | None:
        return options_of(self).evict_after

    @override
    def forward(self, keys: Tensor) -> Tensor:
        """The rows of ``keys``, which may have any shape."""
        return self._look_up(None, Input(keys)) if can_trace(self) else uncompiled(self._look_up, None, Input(keys))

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
        given = Input(keys, offsets, per_sample_weights, include_last_offset)
        return self._look_up(mode, given) if can_trace(self) else uncompiled(self._look_up, mode, given)

    def _look_up(self, mode: str | None, given: Input) -> Tensor:
        _check_keys(given.ids)
        plain = plain_keys_of(self)
        if plain is None:
            return look_up_one(self.weight.feature(mode=mode), given)
        rows = plain.look_up(mode, given)
        if self.weight.requires_grad and torch.is_grad_enabled() and not torch_compat.is_recording():
            rows = rows + self.weight.sum()  # which is zero, and brings a backward pass to the hook
            rows.register_hook(partial(_refuse_training, plain))
        return rows

    def keys(self) -> Tensor:
        """The keys that have a row, in rising order, on the CPU."""
        if (plain := plain_keys_of(self)) is not None:
            return plain.keys.to("cpu", copy=True)
        return uncompiled(reading.sorted_keys, self.weight.table.store, self.weight.table.number)

    def __len__(self) -> int:
        if (plain := plain_keys_of(self)) is not None:
            return len(plain.keys)
        return uncompiled(self.weight.table.total_rows)

    def __bool__(self) -> bool:
        """A module is true even when it is empty, or ``table or other`` would pass over a new table."""
        return True

    @never_compiled
    def nearest(
        self, queries: Tensor, k: int = 10, *, metric: str = "cosine", exclude: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The scores and keys of the ``k`` stored rows nearest to each query, as in ``SharedEmbedding.nearest``.

        In one vector of keys to ``exclude`` for all queries, -1 is a key. In a row for each query it may be padding
        too, so the call raises if the difference would show in the result.
        """
        with torch.no_grad():
            queries = torch.as_tensor(queries)
            if not queries.is_floating_point():
                queries = self(queries)
            search.check_arguments(queries, self.embedding_dim, len(self), k, metric)
            shape = queries.shape[:-1]
            flat = queries.reshape(-1, self.embedding_dim)
            if (plain := plain_keys_of(self)) is None:
                find = partial(in_table, self.weight.table)
            else:
                find = partial(in_sorted, plain.keys, plain.rows.block, self.weight.dtype)
            scores, keys = nearest(find, flat, k, metric, exclude, shape)
        return scores.view(*shape, k), keys.view(*shape, k)

    @never_compiled
    def save_vectors(self, path: str | os.PathLike[str], tokens: vectors.Tokens | None = None) -> None:
        """Stream the stored rows to a file, in the order of :meth:`keys`, as ``SharedEmbedding.save_vectors`` does.

        A row is named by its key, unless ``tokens`` has a name for each. A ``.safetensors`` file holds the tensor
        ``keys`` in either case. While the table is sharded, every rank must call it, and rank 0 writes.
        """
        if (plain := plain_keys_of(self)) is None:
            rows = whole.blocks(self.weight.table, Point.SAVE_VECTORS)
            save_sharded(rows, path, tokens, lambda: self.keys().numpy())
            return
        count, width, step = len(self), self.embedding_dim, block_rows(self.embedding_dim)
        chunks = (plain.rows.block(slice(start, start + step)) for start in range(0, count, step))
        dtype = self.weight.dtype if plain.rows.bits else plain.rows.values.dtype
        vectors.write_vectors(path, tokens, count, width, dtype, chunks, self.keys().numpy())

    @override
    def settings(self) -> str:
        return str(options_of(self))

    @override
    def check_averaging(self, callback: str) -> NoReturn:
        raise ValueError(
            f"{callback} cannot average a KeyedEmbedding, whose keys come and go. Remove the callback, or use a"
            " SharedEmbedding."
        )

    @override
    def complete_state(self, state: dict[str, Any], prefix: str) -> None:
        if plain_keys_of(self) is None:
            keyed_state.complete(state, prefix, self.weight.table)

    @override
    def extra_repr(self) -> str:
        lifetime = f"admit_after={self.admit_after}, evict_after={self.evict_after}"
        return f"{self.embedding_dim}, init_std={self.init_std}, {lifetime}{self._storage_repr()}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "A KeyedEmbedding cannot be scripted. Look the rows up first, and script the rest of the model."
        )

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        current = torch_compat.own_parameters(self).get("weight") if name == "weight" else None
        if current is not None and value is not current:
            make_trainable(self)
            is_plain = plain_keys_of(self) is not None
            is_alike = isinstance(value, KeyedWeight) and value.shape == current.shape
            is_alike = is_alike and value.table.options.storage_dtype == self.storage_dtype
            if not is_alike or is_plain or current.table.in_run:
                raise ValueError(
                    "The weight of a KeyedEmbedding can only become that of another one of the same width and"
                    " storage_dtype, before a run. To set its rows, use `load_state_dict`."
                )
        super().__setattr__(name, value)

    @override
    @never_compiled
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with torch_compat.without_parameter(self, "weight"):
            super()._save_to_state_dict(destination, prefix, keep_vars)
        plain = plain_keys_of(self)
        entries = keyed_state.entries_of(self.weight.table) if plain is None else plain.state()
        destination.update({prefix + name: value for name, value in entries.items()})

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
        plain = plain_keys_of(self)
        table = self.weight.table if plain is None else plain.empty_table()
        own = {prefix + name: name for name in ALL_NAMES}
        rest = {key: value for key, value in state_dict.items() if key not in own}
        with torch_compat.without_parameter(self, "weight"):
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        given = {name: state_dict[key] for key, name in own.items() if key in state_dict}
        missing_keys += [key for key, name in own.items() if name not in given and name != OPTIONAL_NAME]
        if not given:
            return
        try:
            if not {"keys", "weight"} <= given.keys():
                raise ValueError("It needs `keys` and `weight`. For a table that had ids, add `torch.arange(rows)`.")
            contents = contents_of(table, keyed_state.ordinary(given))
        except ValueError as error:
            error_msgs.append(f"The state of the KeyedEmbedding '{prefix.removesuffix('.')}' does not fit. {error}")
        else:
            table.widen_for_loading(self.weight.dtype)
            table.load(contents)
            if plain is not None:
                plain.become(PlainKeys.of_table(table, self.weight))
            if self.row_precision:
                self.row_precision.load(local_metadata)


def plain_keys_of(module: nn.Module) -> PlainKeys | None:
    """Those of a copy from ``to_plain`` or of a served table, whose weight is an ordinary parameter without rows."""
    return torch_compat.own_modules(module).get(PLAIN_KEYS)


def options_of(module: KeyedEmbedding) -> Options:
    plain = plain_keys_of(module)
    return module.weight.table.options if plain is None else plain.options


def make_trainable(module: KeyedEmbedding) -> None:
    """Give up plain keys for a table that a run can take. Packed rows stay as they are."""
    plain = plain_keys_of(module)
    if plain is None or plain.rows.bits:
        return
    if not isinstance(module.weight, KeyedWeight):  # else another module that shares it has come first
        table = plain.empty_table()
        table.load(contents_of(table, plain.state()))
        KeyedWeight.take_over_for(table, module.weight)
    delattr(module, PLAIN_KEYS)


def _refuse_training(plain: PlainKeys, gradient: Tensor) -> NoReturn:
    raise plain.empty_table().cannot_train()


def _check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name}={value!r} must be an integer, {least} or more.")


def _check_keys(keys: Tensor) -> None:
    """Outside a run, the table has no name to give."""
    if not isinstance(keys, Tensor) or keys.dtype not in ID_DTYPES:
        raise TypeError(f"A KeyedEmbedding got keys of type {type_of(keys)}. {remedy_for(keys)}")
