"""The embedding module that users build."""

import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled, uncompiled
from lightning_sharedemb.embedding import outside_runs
from lightning_sharedemb.embedding.base import TableModule, check_function, save_sharded, unsupported_dtype
from lightning_sharedemb.files import vectors
from lightning_sharedemb.queries import search
from lightning_sharedemb.queries.cross_entropy import cross_entropy
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.initializer import FileRows, Initializer, block_rows
from lightning_sharedemb.store.precision import check_range, checked_storage_dtype, narrowed, round_to_nearest
from lightning_sharedemb.table import whole
from lightning_sharedemb.table.features import Input, flattened, in_any_layout, is_jagged
from lightning_sharedemb.table.lookup import look_up_one
from lightning_sharedemb.table.table import Table
from lightning_sharedemb.weight.functional import bag_of_unique_rows, of_unique_rows
from lightning_sharedemb.weight.weight import TableWeight, is_traceable

_LOAD_AT_ONCE_BYTES = 256_000_000
_first_memory: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
"""The address of the tensor that ``from_pretrained`` was given."""


class SharedEmbedding(nn.Embedding, TableModule):
    """An ``nn.Embedding`` that ``SharedEmbeddingStrategy`` shards over the ranks.

    It allocates nothing until a run starts, and then only this rank's rows. Used outside a run, it is an ordinary
    table in one process.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The width of a row.
        padding_idx: A row that starts at zero and gets no gradient.
        sparse: By default the table trains as ``nn.Embedding(n, d)`` does, by sparse updates wherever those give that
            result. ``True`` asks for lazy updates: Adam and weight decay then change only the rows that were looked
            up. ``False`` makes every gradient and update dense.
        init: Fills a block of rows in place, as ``torch.nn.init`` functions do. The default is N(0, 1).
        optimizer: Builds the table's own optimizer from a list of parameters. It may return whatever
            ``configure_optimizers`` may return for one optimizer. No other strategy can train such a table.
        dtype: The type of the rows, their gradient and their optimizer state.
        max_norm: As in ``nn.Embedding``, a row that is looked up is first shrunk to this norm if it is longer.
        norm_type: The order of that norm.
        scale_grad_by_freq: As in ``nn.Embedding``, an id's gradient is divided by its count in that call on that rank.
        growable: Whether it loads and resumes from a table with fewer rows, which become its first ones.
        storage_dtype: ``torch.bfloat16`` or ``torch.float16``, to store the rows in 16 bits from a run's start on.
            Updates then round stochastically, and all else stays in ``dtype``.

    >>> words = SharedEmbedding(1000, 8)
    >>> words(torch.tensor([[1, 2, 3]])).shape
    torch.Size([1, 3, 8])
    """

    may_be_sparse: bool
    """Whether it was not given ``sparse=False``. Other code reads ``sparse``, which is false by default as in torch."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool | None = None,
        init: Callable[[Tensor], object] | None = None,
        optimizer: Callable[[list[nn.Parameter]], Any] | None = None,
        dtype: torch.dtype | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        growable: bool = False,
        storage_dtype: torch.dtype | None = None,
    ) -> None:
        dtype = dtype or torch.get_default_dtype()
        if num_embeddings < 1 or embedding_dim < 1:
            raise ValueError(f"A table needs at least one row and one column, not {num_embeddings} x {embedding_dim}.")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx={padding_idx} is outside the table. Use a row below {num_embeddings}.")
        if not dtype.is_floating_point:
            raise unsupported_dtype(dtype)
        storage_dtype = checked_storage_dtype(storage_dtype, dtype)
        check_function("init", init)
        check_function("optimizer", optimizer)
        shape_only = torch.empty(num_embeddings, embedding_dim, device="meta")
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, _weight=shape_only
        )
        self.sparse = sparse  # type: ignore[assignment]  # see __setattr__
        self.init = init
        self.optimizer = optimizer
        self.growable = growable
        like = torch.empty(0, dtype=dtype)
        if like.is_meta:  # it needs no such help to put off allocating
            like = like.new_empty(0, device="cpu")
        initializer = self._initializer(dtype, storage_dtype)
        self._init_precision(storage_dtype, initializer.seed)
        self.weight = TableWeight.unallocated(initializer, like, requires_grad=True)

    @classmethod
    @override
    def from_pretrained(  # type: ignore[override]
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None, **kwargs: Any
    ) -> Self:
        """A table that starts as ``embeddings``, as ``nn.Embedding.from_pretrained`` gives."""
        if not isinstance(embeddings, Tensor) or embeddings.dim() != 2:
            raise ValueError("embeddings must be a 2-D tensor, with one row for each id.")
        table = cls(len(embeddings), embeddings.shape[1], padding_idx, **_with_dtype(kwargs, embeddings.dtype))
        values = embeddings.detach()
        dtype = table.weight.dtype
        if table.storage_dtype is None:
            table.weight = nn.Parameter(values.to(dtype), requires_grad=not freeze)
            _first_memory[table] = table.weight.data_ptr()
        else:
            table.weight = TableWeight.of_values(narrowed(values, table.storage_dtype), dtype, not freeze)
        return table

    @classmethod
    def from_vectors(
        cls,
        path: str | os.PathLike[str],
        tokens: vectors.Tokens | None = None,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        **kwargs: Any,
    ) -> Self:
        """A trainable table from a word2vec, GloVe, fastText ``.vec``, ``.npy`` or ``.safetensors`` file.

        With ``tokens``, row ``i`` is the vector of ``tokens[i]``, and a token that the file lacks keeps its ``init``.
        ``tokens`` may also be a dict from each token to its id, such as a tokenizer's ``get_vocab()``.
        ``encoding`` and ``errors`` decode a text file, or the tokens of a word2vec binary file, as in ``bytes.decode``.
        A large file is checked now and read when the rows are allocated, so it must stay in place until then.
        """
        if tokens is not None:
            tokens = vectors.in_order_of_ids(tokens)
        file = vectors.scan(path, encoding=encoding, errors=errors, dtype=kwargs.get("dtype"))
        rows = FileRows(file, None if tokens is None else file.rows_of(tokens))
        table = cls(file.count if tokens is None else len(tokens), file.width, **_with_dtype(kwargs, file.dtype))
        weight = table.weight
        assert isinstance(weight, TableWeight) and weight.initializer is not None
        weight.table.first_values = replace(weight.initializer, file_rows=rows)
        if weight.nbytes <= _LOAD_AT_ONCE_BYTES:
            weight.materialize()
        return table

    @override
    def forward(self, input: Tensor) -> Tensor:
        return self._rows(input) if can_trace(self) else uncompiled(self._rows, input)

    def _rows(self, input: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, TableWeight) and weight.table.first_values is None and is_plain_lookup(self):
            if torch.compiler.is_dynamo_compiling():
                return look_up_one(weight.feature(self.padding_idx), Input(input))
            return weight.bound(self.padding_idx)(input)
        if self.scale_grad_by_freq and _trains_sparsely(self) and not self._sharded:  # torch scales only dense ones
            return in_any_layout(
                lambda given: of_unique_rows(partial(_rows, self), given.ids, True), Input(input), False
            )
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.may_be_sparse
        return F.embedding(input, weight, *options)

    def bag(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
    ) -> Tensor:
        """Pool the rows of ``ids``, as ``nn.EmbeddingBag`` does."""
        pool = partial(bag, self, ids, offsets, per_sample_weights, mode=mode, include_last_offset=include_last_offset)
        return pool() if can_trace(self) else uncompiled(pool)

    @never_compiled
    def cross_entropy(
        self,
        hidden: Tensor,
        targets: Tensor,
        *,
        bias: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        """``F.cross_entropy(F.linear(hidden, self.weight, bias), targets, ...)``, without ever holding the logits.

        Like a lookup, it needs no other rank to make the same call. Every row gets a gradient, in a sparse table too.

        Args:
            hidden: Vectors along the last dimension.
            targets: An id for each vector, in the shape of the other dimensions.
            bias: A number for each id, which is added to its logits.
            ignore_index: A target that marks a vector to leave out. Such a vector costs no time.
            label_smoothing: The share of each target that is spread evenly over all ids.
            reduction: ``"mean"`` or ``"sum"`` over this rank's vectors, or ``"none"``.

        >>> items = SharedEmbedding(1000, 8)
        >>> items.cross_entropy(torch.zeros(2, 8), torch.tensor([3, 7])).exp().round().item()
        1000.0
        """
        weight = self.weight
        feature = None
        if isinstance(weight, TableWeight):
            if weight.sharded:
                feature = weight.feature()
            else:
                weight.materialize()
        return cross_entropy(weight, feature, hidden, targets, bias, ignore_index, label_smoothing, reduction)

    @property
    def local_rows(self) -> range:
        """The ids whose rows this rank holds."""
        return self._sharded.local_rows if self._sharded else range(self.num_embeddings)

    def full_tensor(self) -> Tensor:
        """A copy of the whole table on the CPU. While the table is sharded, every rank must call it."""
        if self._sharded:
            return uncompiled(whole.gather, self._sharded, Point.FULL_TENSOR).to(self.weight.dtype)
        return self.weight.detach().to("cpu", copy=True)

    def nearest(
        self, queries: Tensor, k: int = 10, *, metric: str = "cosine", exclude: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The scores and ids of the ``k`` rows nearest to each query, best first.

        Ties go to the lower id, and a row that is not finite comes last. Like a lookup, it needs no other rank to
        make the same call.

        Args:
            queries: Vectors along the last dimension, or integer ids, which stand for their rows.
            k: How many rows to find for each query.
            metric: ``"cosine"`` or ``"dot"``.
            exclude: For each query, ids to leave out, padded with -1. One vector of ids counts for all queries.
        """
        return nearest(self, queries, k, metric=metric, exclude=exclude)

    @never_compiled
    def save_vectors(self, path: str | os.PathLike[str], tokens: vectors.Tokens | None = None) -> None:
        """Stream the table to a file, in the format that its suffix picks.

        ``.safetensors`` and ``.npy`` are those formats, and ``.bin`` is word2vec binary. The suffix of another format,
        such as ``.parquet`` or ``.pt``, is refused. Any other name gives word2vec text.

        Add ``.gz`` to compress. While the table is sharded, every rank must call it, and rank 0 writes.
        """
        if table := self._sharded:
            save_sharded(whole.blocks(table, Point.SAVE_VECTORS), path, tokens, None)
            return
        dtype = self.storage_dtype or self.weight.dtype
        check_range(self.weight.detach(), self.storage_dtype)
        chunks = (chunk.to("cpu", dtype) for chunk in self.weight.detach().split(block_rows(self.embedding_dim)))
        vectors.write_vectors(path, tokens, self.num_embeddings, self.embedding_dim, dtype, chunks)

    @override
    def reset_parameters(self) -> None:
        """Draw new first values with ``init``."""
        weight = self.weight
        if isinstance(weight, TableWeight) and not weight.sharded:
            weight.table.first_values = self._initializer(weight.dtype, self.storage_dtype)
        else:
            self._initializer(weight.dtype, self.storage_dtype).fill(weight.detach())

    @override
    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.may_be_sparse else ", sparse=False") + self._storage_repr()

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("A SharedEmbedding cannot be scripted. Script the copy that `to_plain(model)` gives.")

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sparse":
            self.may_be_sparse = value is None or bool(value)
            value = bool(value)
        current = torch_compat.own_parameters(self).get("weight") if name == "weight" else None
        if current is not None and value is not current:
            if isinstance(current, TableWeight) and current.table.in_run:
                raise RuntimeError(
                    f"The weight of '{current.table.name}' cannot be replaced during a run. Assign it before the run,"
                    " or pass `init=`."
                )
            if isinstance(value, Tensor) and value.shape != current.shape:
                raise ValueError(
                    f"This table is {tuple(current.shape)}, so its weight cannot become {tuple(value.shape)}. Build a"
                    " table of that shape, with `from_pretrained` or `init=`."
                )
        super().__setattr__(name, value)
        if name in ("weight", "sparse", "optimizer") and "optimizer" in vars(self):  # else it is being built
            outside_runs.guard(self)

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"may_be_sparse": state["sparse"], **state})  # 0.2.0 had only `sparse`.
        outside_runs.guard(self)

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
        key = prefix + "weight"
        saved = state_dict.get(key)
        if isinstance(saved, Tensor) and not self._sharded:  # the ranks of a sharded table each check their share
            check_range(saved, self.storage_dtype, prefix.removesuffix("."))
        if self.row_precision and isinstance(saved, Tensor) and local_metadata.get("assign_to_params_buffers"):
            state_dict[key] = saved.detach().to(self.weight.dtype, copy=True)  # which is ours to round
        has_grown = self._grow_from(state_dict, key, error_msgs)
        with torch_compat.without_parameter(self, "weight") if has_grown else nullcontext():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        if self.row_precision and saved is not None:
            self.row_precision.load(local_metadata)
            if not isinstance(self.weight, TableWeight):
                round_to_nearest(self.weight, self.row_precision.dtype)

    def _grow_from(self, state_dict: dict[str, Any], key: str, error_msgs: list[str]) -> bool:
        """Take a smaller saved table out of the state and load it, if that is allowed. Returns whether it was."""
        saved = state_dict.get(key)
        count = self.num_embeddings
        if not isinstance(saved, Tensor) or saved.shape[1:] != (self.embedding_dim,) or len(saved) == count:
            return False
        if len(saved) > count:
            remedy = f"Even with growable=True a table cannot shrink, so build it with {len(saved):,} rows or more."
        elif self.growable:
            self._load_first_rows(state_dict.pop(key))
            return True
        else:
            remedy = "Pass growable=True to keep the saved rows and add new ones."
        error_msgs.append(f"The saved {key} has {len(saved):,} rows, and the table has {count:,}. {remedy}")
        return False

    @torch.no_grad()
    def _load_first_rows(self, saved: Tensor) -> None:
        """While a run is set up, they stay in their file until each rank copies its share."""
        if table := self._sharded:
            table.start_with(saved)
            if isinstance(table.first_values, Initializer):
                return
        self.weight[: len(saved)].copy_(saved)

    @property
    def _sharded(self) -> Table | None:
        weight = self.weight
        return weight.table if isinstance(weight, TableWeight) and weight.sharded else None

    def _initializer(self, dtype: torch.dtype, storage_dtype: torch.dtype | None) -> Initializer:
        shape = self.num_embeddings, self.embedding_dim
        return Initializer(*shape, dtype, self.init, self.padding_idx, storage_dtype=storage_dtype)


def _with_dtype(arguments: dict[str, Any], of_source: torch.dtype) -> dict[str, Any]:
    """A table has the dtype of the rows that it starts from, unless those 16 bits are only meant for storage."""
    if arguments.get("storage_dtype") is not None:
        of_source = torch.promote_types(of_source, torch.float32)
    return {"dtype": of_source, **arguments}


def has_borrowed_memory(module: nn.Module) -> bool:
    """Whether its weight still lies in the tensor that it started from, which others may have started from too."""
    return module in _first_memory and _first_memory[module] == module.get_parameter("weight").data_ptr()


def has_sparse_gradient(module: nn.Module) -> bool:
    """Whether the lookups of an embedding module of any kind give one."""
    return module.may_be_sparse if isinstance(module, SharedEmbedding) else bool(module.sparse)


def can_trace(module: nn.Module) -> bool:
    """Whether ``torch.compile`` is at work, and can keep the module's lookups in its graph."""
    if not (torch.compiler.is_dynamo_compiling() and is_plain_lookup(module)):
        return False
    weight = module.weight
    if isinstance(weight, TableWeight):
        return is_traceable(weight, module.padding_idx)
    return not (_trains_sparsely(module) and torch.is_grad_enabled())


def _trains_sparsely(module: nn.Module) -> bool:
    """Whether a lookup may have to give a sparse gradient. An exported one never does."""
    return has_sparse_gradient(module) and bool(module.weight.requires_grad) and not torch_compat.is_exporting()


def is_plain_lookup(module: nn.Module) -> bool:
    """Whether a call can go straight to the kernels. Any other takes torch's path, on which the weight decides."""
    return module.max_norm is None and not module.scale_grad_by_freq and not torch_compat.inside_transform()


def _rows(table: nn.Embedding, ids: Tensor) -> Tensor:
    """Of unique ids, with a sparse gradient."""
    return F.embedding(ids, table.weight, table.padding_idx, table.max_norm, table.norm_type, sparse=True)


def bag(
    table: nn.Embedding,
    ids: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    *,
    mode: str = "mean",
    include_last_offset: bool = False,
) -> Tensor:
    if is_jagged(ids):  # whose own dispatch would pass over a sharded weight's
        ids, offsets, per_sample_weights, include_last_offset = flattened(Input(ids, offsets, per_sample_weights), True)
    is_sharded = isinstance(table.weight, TableWeight) and table.weight.sharded
    if include_last_offset and offsets is not None and not is_sharded:  # as `without_rest` explains
        return bag(table, ids, offsets, per_sample_weights, mode=mode)[:-1]
    options: dict[str, Any] = {
        "offsets": offsets,
        "per_sample_weights": per_sample_weights,
        "mode": mode,
        "include_last_offset": include_last_offset,
        "scale_grad_by_freq": table.scale_grad_by_freq,
    }
    sparse = has_sparse_gradient(table)
    if (mode == "max" or table.scale_grad_by_freq) and not is_sharded:  # torch has neither sparse
        if _trains_sparsely(table):
            return bag_of_unique_rows(partial(_rows, table), ids, table.padding_idx, **options)
        sparse = False
    options |= {"max_norm": table.max_norm, "norm_type": table.norm_type}
    return F.embedding_bag(ids, table.weight, padding_idx=table.padding_idx, sparse=sparse, **options)


@never_compiled
@torch.no_grad()
def nearest(
    table: nn.Embedding | nn.EmbeddingBag,
    queries: Tensor,
    k: int = 10,
    *,
    metric: str = "cosine",
    exclude: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """``SharedEmbedding.nearest``, which a served table of any class has too."""
    weight, count, width = table.weight, table.num_embeddings, table.embedding_dim
    sharded = weight.table if isinstance(weight, TableWeight) and weight.sharded else None
    queries = torch.as_tensor(queries)
    if not queries.is_floating_point():
        ids = queries.to(weight.device)
        queries = F.embedding(ids, weight) if isinstance(table, nn.EmbeddingBag) else table(ids)
    search.check_arguments(queries, width, count, k, metric)
    shape = queries.shape[:-1]
    excluded = search.excluded_pairs(exclude, shape, count, k)
    scores, ids = search.nearest(sharded or weight.detach(), queries.reshape(-1, width), k, metric, excluded)
    return scores.view(*shape, k), ids.view(*shape, k)
