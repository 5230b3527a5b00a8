"""Many tables in one call."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import uncompiled
from lightning_sharedemb.embedding import members
from lightning_sharedemb.embedding.members import AnyEmbedding, Name
from lightning_sharedemb.table.features import MODES, Feature, Input, check_input, flattened, is_jagged, like_ids
from lightning_sharedemb.table.lookup import look_up_columns, look_up_each


class EmbeddingCollection(nn.Module):
    """Looks up many features in one call, which is one round on the collective transport.

    Widths may differ, and one table may serve several features. Outside a run it is an ordinary module.

    Args:
        tables: Each feature's ``nn.Embedding``, ``nn.EmbeddingBag``, ``SharedEmbedding`` or ``KeyedEmbedding``, by
            name or in a list. State keys are those of a ``ModuleDict`` or a ``ModuleList``.
        pooling: ``"sum"``, ``"mean"`` or ``"max"`` for all features, or a mapping from some of them to one of those.
            An ``nn.EmbeddingBag`` uses its own mode.

    >>> users, items = nn.Embedding(100, 4), nn.Embedding(500, 8)
    >>> tables = EmbeddingCollection({"user": users, "item": items, "history": items}, pooling={"history": "mean"})
    >>> rows = tables({"user": torch.tensor([3, 7]), "history": (torch.tensor([1, 2, 9]), torch.tensor([0, 2]))})
    >>> rows["user"].shape, rows["history"].shape
    (torch.Size([2, 4]), torch.Size([2, 8]))
    >>> tables(torch.tensor([[3, 1, 2], [7, 4, 9]])).shape
    torch.Size([2, 20])
    """

    def __init__(
        self,
        tables: Mapping[str, AnyEmbedding] | Iterable[AnyEmbedding],
        *,
        pooling: str | Mapping[Any, str | None] | None = None,
    ) -> None:
        super().__init__()
        self._keys: dict[Name, str] = {}
        """Each feature's key among the submodules."""
        if not isinstance(tables, Iterable):
            raise TypeError(f"tables must be a mapping or a list of embeddings, not {type(tables).__name__}.")
        if isinstance(tables, Mapping | nn.ModuleDict):
            for name, table in tables.items():
                self._add(name, name, table)
        else:
            for number, table in enumerate(tables):
                self._add(number, str(number), table)
        if not self._keys:
            raise ValueError("An EmbeddingCollection needs at least one table.")
        self._pooling = dict(pooling) if isinstance(pooling, Mapping) else dict.fromkeys(self._keys, pooling)
        for feature, mode in self._pooling.items():
            if feature not in self._keys:
                raise ValueError(f"pooling names the unknown feature {feature!r}. The features are {list(self._keys)}.")
            if mode is not None and mode not in MODES:
                raise ValueError(
                    f"The pooling of the feature {feature!r} must be 'sum', 'mean' or 'max', not {mode!r}."
                )

    @override
    def forward(self, ids: Any) -> Any:
        """Give a mapping of any of the features for a dict of their rows, or one tensor for all rows side by side.

        In a mapping, a pooled feature takes ``(samples, bag)`` ids or a tuple of 1-D ids and offsets. One tensor is
        ``(samples, features)`` or ``(samples, features, bag)``. A tuple may end in per-sample weights.
        """
        if torch.compiler.is_compiling() and all(map(members.can_be_traced, self.children())):
            return self._look_up(ids)
        return uncompiled(self._look_up, ids)

    def __getitem__(self, name: Name) -> AnyEmbedding:
        """The table of a feature."""
        if isinstance(name, int) and name < 0 and name + len(self) in self._keys:
            name += len(self)
        return self._table(name)

    def __iter__(self) -> Iterator[Any]:
        """As a ``ModuleDict`` gives its keys, and a ``ModuleList`` its tables."""
        is_list = 0 in self._keys
        return map(self._table, self._keys) if is_list else iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    @override
    def extra_repr(self) -> str:
        pooled = {name: mode for name, mode in self._pooling.items() if mode is not None}
        return f"pooling={pooled}" if pooled else ""

    def _add(self, name: Name, key: str, table: AnyEmbedding) -> None:
        if not isinstance(table, AnyEmbedding):
            raise TypeError(
                f"The feature {name!r} has a {type(table).__name__}."
                " Give it an nn.Embedding, an nn.EmbeddingBag, a SharedEmbedding or a KeyedEmbedding."
            )
        try:
            self.add_module(key, table)
        except (KeyError, TypeError) as error:
            raise ValueError(f"The feature {name!r} cannot name a submodule: {error.args[0]}. Rename it.") from None
        self._keys[name] = key

    def _table(self, name: Name) -> AnyEmbedding:
        if name not in self._keys:
            raise KeyError(f"The collection has no feature {name!r}. Its features are {list(self._keys)}.")
        return torch_compat.own_modules(self)[self._keys[name]]

    def _mode(self, name: Name, table: AnyEmbedding) -> str | None:
        return table.mode if isinstance(table, nn.EmbeddingBag) else self._pooling.get(name)

    def _look_up(self, ids: Any) -> Any:
        if isinstance(ids, Mapping):
            return self._look_up_each(ids)
        return self._look_up_joined(ids)

    def _look_up_each(self, arguments: Mapping[Name, Any]) -> dict[Name, Tensor]:
        features = {}
        inputs = []
        rows = {}
        jagged = {}
        for name, argument in arguments.items():
            table = self._table(name)
            mode = self._mode(name, table)
            given = _input_of(name, table, mode, argument)
            if is_jagged(given.ids):
                jagged[name] = given.ids, mode is not None
                given = flattened(given, mode is not None)
                if mode is not None and not getattr(table, "include_last_offset", False):
                    assert given.offsets is not None
                    given = given._replace(offsets=given.offsets[:-1], include_last_offset=False)
            check_input(given, mode, f"the feature {name!r}")
            if feature := members.sharded_feature(name, table, mode):
                features[name] = feature
                inputs.append(given)
            else:
                rows[name] = members.call(name, table, mode, given)
        if features:
            rows.update(zip(features, look_up_each(list(features.values()), inputs)))
        if len(features) < len(arguments):
            members.raise_for_all_ranks()
        rows.update({name: like_ids(rows[name], *layout) for name, layout in jagged.items()})
        return {name: rows[name] for name in arguments}

    def _look_up_joined(self, argument: Any) -> Tensor:
        ids, weights = self._checked_columns(argument)
        bags = ids if ids.dim() == 3 else ids[:, :, None]
        features: list[Feature] = []
        for name, key in self._keys.items():
            table = torch_compat.own_modules(self)[key]
            mode = self._mode(name, table)
            if mode is None and (ids.dim() == 3 or weights is not None):
                raise _not_pooled(name)
            if feature := members.sharded_feature(name, table, mode):
                features.append(feature)
        if len(features) == len(self._keys):
            joined = look_up_columns(features, bags, weights)
            if joined is not None:
                return joined
        columns: Iterable[Tensor | tuple[Tensor, Tensor]] = ids.unbind(1)
        if weights is not None:
            columns = zip(ids.unbind(1), weights.unbind(1))
        rows = self._look_up_each(dict(zip(self._keys, columns)))
        return torch.cat(list(rows.values()), dim=1)

    def _checked_columns(self, argument: Any) -> tuple[Tensor, Tensor | None]:
        ids, weights = argument if isinstance(argument, tuple | list) and len(argument) == 2 else (argument, None)
        if not isinstance(ids, Tensor) or not (weights is None or _is_weights(weights)):
            raise TypeError(
                "A collection takes a mapping from features to their ids, one tensor of ids with a column for each"
                " feature, or a tuple of that tensor and floating-point per-sample weights."
            )
        check_input(Input(ids), None, "a collection")
        if ids.dim() not in (2, 3) or ids.shape[1] != len(self._keys):
            raise ValueError(
                f"The ids have shape {tuple(ids.shape)}, and the collection has the {len(self._keys)} features"
                f" {list(self._keys)}. Pass (samples, {len(self._keys)}) or (samples, {len(self._keys)}, bag), or a"
                " mapping with some of the features."
            )
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(f"The weights have shape {tuple(weights.shape)}. Give that of ids, {tuple(ids.shape)}.")
        return ids, weights


def _input_of(name: Name, table: AnyEmbedding, mode: str | None, argument: Any) -> Input:
    """From ids, or a tuple of ids, optional offsets and optional weights. A loader turns tuples into lists."""
    ids, offsets, weights = argument, None, None
    if isinstance(argument, tuple | list):
        if not 1 <= len(argument) <= 3 or not all(part is None or isinstance(part, Tensor) for part in argument):
            raise TypeError(
                f"The feature {name!r} takes a tensor of ids, or a tuple of tensors: (ids, offsets), (ids, weights)"
                " or (ids, offsets, weights)."
            )
        ids, offsets, weights = (*argument, None, None)[:3]
        if len(argument) == 2 and _is_weights(offsets):
            offsets, weights = None, offsets
    if mode is None and not (offsets is None and weights is None):
        raise _not_pooled(name)
    if mode is not None and offsets is None and isinstance(ids, Tensor) and ids.dim() == 1:  # one id in each bag
        ids = ids[:, None]
        if weights is not None:
            weights = weights.unsqueeze(-1)
    include_last_offset = offsets is not None and getattr(table, "include_last_offset", False)
    return Input(ids, offsets, weights, include_last_offset)


def _is_weights(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _not_pooled(name: Name) -> ValueError:
    return ValueError(
        f"The feature {name!r} is not pooled, so it takes no bags, offsets or weights. Give it a mode in `pooling`."
    )
