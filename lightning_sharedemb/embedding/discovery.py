"""Find a model's embeddings, and decide which of them to shard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.collection import EmbeddingCollection
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.members import AnyEmbedding
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.precision import Precision
from lightning_sharedemb.weight.keyed.weight import KeyedWeight
from lightning_sharedemb.weight.weight import TableWeight

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag, KeyedEmbedding)
OWN_EMBEDDINGS = (SharedEmbedding, KeyedEmbedding)


@dataclass(eq=False)
class Embedding:
    """One weight, with every embedding module that holds it."""

    weight: Tensor
    paths: dict[str, AnyEmbedding] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    required: bool = False
    """Whether the user asked for sharding, so that it is an error to leave the table whole."""
    why_whole: str | None = None
    is_collected: bool = False
    """Whether it is in an EmbeddingCollection. Other tables promise that rank 0 owns id 0."""
    is_average: bool = False
    """Whether it belongs to a callback's copy of the model, which no optimizer steps."""

    @property
    def name(self) -> str:
        return next(iter(self.paths))

    @property
    def modules(self) -> list[AnyEmbedding]:
        return list(dict.fromkeys(self.paths.values()))

    @property
    def sparse(self) -> bool:
        return all(module.sparse for module in self.modules)

    @property
    def lazy(self) -> bool:
        """Whether every module was given ``sparse=True``. As in torch, one dense use makes the gradient dense."""
        return self.sparse and all(module.lazy for module in self.modules if isinstance(module, SharedEmbedding))

    @property
    def plain(self) -> bool:
        return not self.own_modules

    @property
    def own_modules(self) -> list[SharedEmbedding | KeyedEmbedding]:
        return [module for module in self.modules if isinstance(module, OWN_EMBEDDINGS)]

    def share_precision(self) -> Precision | None:
        """Give all modules that of the first, and return it. An average keeps every bit, or it would stall."""
        dtypes = {str(module.storage_dtype) for module in self.own_modules}
        if len(dtypes) > 1:
            raise ValueError(
                f"The modules {list(self.paths)} share one table, but have the storage_dtype"
                f" {' and '.join(sorted(dtypes))}. Give all the same."
            )
        precision = None if self.plain or self.is_average else self.own_modules[0].row_precision
        for module in self.own_modules:
            module.row_precision = precision
        return precision

    @property
    def make_optimizer(self) -> object:
        if self.is_average:
            return None
        for module in self.own_modules:
            if module.optimizer:
                return module.optimizer
        return None

    def add_path(self, path: str, module: AnyEmbedding, model: str) -> None:
        self.paths[path] = module
        if model not in self.models:
            self.models.append(model)

    def decide(self, shard: Sequence[str] | None, is_named: bool, obstacle: str | None, doubt: str | None) -> None:
        """Set ``required`` and ``why_whole``. An ``obstacle`` rules sharding out, and a ``doubt`` speaks against it."""
        is_kept = isinstance(self.weight, TableWeight) and self.weight.sharded
        self.required = not self.plain or is_kept or is_named
        if self.required:
            if obstacle:
                remedy = "Leave it out of `shard`" if self.plain else "Use a plain nn.Embedding"
                raise ValueError(f"'{self.name}' cannot be sharded: {obstacle}. {remedy}, and it stays replicated.")
        elif shard is not None:
            self.why_whole = "not in `shard`"
        elif obstacle or doubt:
            self.why_whole = obstacle or doubt
        elif not self.sparse and len(self.models) < 2:
            self.why_whole = "dense, and used by one model"


def find_embeddings(models: Mapping[str, nn.Module], shard: Sequence[str] | None, control: Control) -> list[Embedding]:
    """All embeddings of ``models``, in order. Those to shard have no ``why_whole``. Every rank calls it."""
    embeddings = _embeddings_of(models)
    named = _named_paths(shard or (), embeddings)
    holders = _holders_by_parameter(models)
    collected = _collected_modules(models)
    by_storage = _tensors_by_storage(models)
    hooked = _names_with_hooks(embeddings, control)
    for embedding in embeddings:
        embedding.is_collected = not collected.isdisjoint(embedding.modules)
        is_named = not named.isdisjoint(embedding.paths)
        obstacle = _obstacle(embedding) or _storage_tie(embedding, by_storage)
        doubt = _doubt(embedding, holders.get(id(embedding.weight), {}), embedding.name in hooked)
        embedding.decide(shard, is_named, obstacle, doubt)
    return embeddings


def has_own_forward(module: nn.Module) -> bool:
    original = nn.EmbeddingBag if isinstance(module, nn.EmbeddingBag) else nn.Embedding
    return getattr(module.forward, "__func__", None) is not original.forward


def _embeddings_of(models: Mapping[str, nn.Module]) -> list[Embedding]:
    found: dict[int, Embedding] = {}
    for name, model in models.items():
        for path, module in model.named_modules(prefix=name, remove_duplicate=False):
            if not isinstance(module, EMBEDDINGS):
                continue
            # A parametrized weight is computed at each access, so its module stands for it.
            identity = id(torch_compat.own_parameters(module).get("weight", module))
            if identity not in found:
                found[identity] = Embedding(module.weight)
            found[identity].add_path(path, module, name)
    return list(found.values())


def _holders_by_parameter(models: Mapping[str, nn.Module]) -> dict[int, dict[str, nn.Module]]:
    """For the ``id`` of each parameter, its paths and the module that holds it at each."""
    holders: dict[int, dict[str, nn.Module]] = {}
    for name, model in models.items():
        for path, module in model.named_modules(prefix=name, remove_duplicate=False):
            for key, parameter in torch_compat.own_parameters(module).items():
                holders.setdefault(id(parameter), {})[f"{path}.{key}".lstrip(".")] = module
    return holders


def _collected_modules(models: Mapping[str, nn.Module]) -> set[nn.Module]:
    """The tables of all EmbeddingCollections."""
    collected: set[nn.Module] = set()
    for model in models.values():
        for module in model.modules():
            if isinstance(module, EmbeddingCollection):
                collected.update(module.children())
    return collected


def _names_with_hooks(embeddings: Sequence[Embedding], control: Control) -> set[str]:
    """Of those whose weight has gradient hooks on any rank. A logger may watch the model on rank 0 alone."""
    with torch_compat.without_subclass_dispatch():
        own = {embedding.name for embedding in embeddings if torch_compat.gradient_hooks(embedding.weight)}
    return set().union(*control.gather(Point.SET_UP, own))


def _named_paths(patterns: Sequence[str], embeddings: Sequence[Embedding]) -> set[str]:
    """The paths that the entries of ``shard`` name, exactly or with wildcards."""
    paths = [path for embedding in embeddings for path in embedding.paths]
    named = set()
    for pattern in patterns:
        if pattern in paths:
            named.add(pattern)
            continue
        matches = [path for path in paths if fnmatchcase(path, pattern)]
        if not matches:
            raise ValueError(f"shard names {pattern!r}, which matches no embedding of this model. Choose from {paths}.")
        named.update(matches)
    return named


def _obstacle(embedding: Embedding) -> str | None:
    """Why it cannot be sharded."""
    if isinstance(embedding.weight, KeyedWeight):
        return None
    for module in embedding.modules:
        if "weight" not in torch_compat.own_parameters(module):
            return "its weight is parametrized"
        if module.scale_grad_by_freq:
            return "it sets scale_grad_by_freq"
    if type(embedding.weight) not in (nn.Parameter, TableWeight):
        return f"its weight is a {type(embedding.weight).__name__}"
    if not embedding.weight.is_floating_point() or embedding.weight.numel() == 0:
        return "it holds no floating-point numbers"
    return None


def _doubt(embedding: Embedding, holders: dict[str, nn.Module], has_hooks: bool) -> str | None:
    """Why sharding may not pay, so that it takes the user's word."""
    for module in embedding.modules:
        if has_own_forward(module):
            return f"{type(module).__name__} has its own forward"
        if module.max_norm is not None:
            return "it sets max_norm"
    for path, holder in holders.items():
        if not isinstance(holder, EMBEDDINGS):
            return f"its weight is tied to {path} of a {type(holder).__name__}"
    return "its weight has gradient hooks" if has_hooks else None


class _ModuleTensor(NamedTuple):
    """A parameter or a buffer, and the module that has it."""

    path: str
    module: nn.Module
    tensor: Tensor


def _tensors_by_storage(models: Mapping[str, nn.Module]) -> dict[int, list[_ModuleTensor]]:
    found: dict[int, list[_ModuleTensor]] = {}
    for name, model in models.items():
        for prefix, module in model.named_modules(prefix=name):
            parameters = module.named_parameters(prefix, recurse=False)
            buffers = module.named_buffers(prefix, recurse=False)
            for path, tensor in (*parameters, *buffers):
                if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta:
                    found.setdefault(tensor.untyped_storage().data_ptr(), []).append(
                        _ModuleTensor(path, module, tensor)
                    )
    return found


def _storage_tie(embedding: Embedding, by_storage: dict[int, list[_ModuleTensor]]) -> str | None:
    """Another parameter or buffer on the same memory, which sharding would untie."""
    weight = embedding.weight
    if isinstance(weight, TableWeight) or not weight.requires_grad:
        return None
    for path, module, other in by_storage.get(weight.untyped_storage().data_ptr(), ()):
        if other is not weight and _overlap(weight, other):
            if embedding.plain or not isinstance(module, EMBEDDINGS):
                return f"its weight is tied to {path}, with which it shares memory"
            weight.data = weight.data.clone()  # two tables that start from one tensor
    return None


def _overlap(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes
