"""Find a model's embeddings, and decide which of them to shard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharedemb import torch_compat
from lightning_sharedemb.distributed.control import Control
from lightning_sharedemb.distributed.points import Point
from lightning_sharedemb.embedding.collection import EmbeddingCollection
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.embedding.keyed.weight import KeyedWeight
from lightning_sharedemb.embedding.members import Member
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.embedding.weight import TableWeight

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag, KeyedEmbedding)
OWN_EMBEDDINGS = (SharedEmbedding, KeyedEmbedding)


@dataclass(eq=False)
class Embedding:
    """One weight, with every embedding module that holds it."""

    weight: Tensor
    paths: dict[str, Member] = field(default_factory=dict)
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
    def modules(self) -> list[Member]:
        return list(dict.fromkeys(self.paths.values()))

    @property
    def sparse(self) -> bool:
        return all(module.sparse for module in self.modules)

    @property
    def plain(self) -> bool:
        return not any(isinstance(module, OWN_EMBEDDINGS) for module in self.modules)

    @property
    def make_optimizer(self) -> object:
        if self.is_average:
            return None
        return next((m.optimizer for m in self.modules if isinstance(m, OWN_EMBEDDINGS) and m.optimizer), None)


def find_embeddings(models: Mapping[str, nn.Module], shard: Sequence[str] | None, control: Control) -> list[Embedding]:
    """All embeddings of ``models``, in order. Those to shard have no ``why_whole``. Every rank calls it."""
    found: dict[int, Embedding] = {}
    holders: dict[int, dict[str, nn.Module]] = {}
    collected: set[nn.Module] = set()
    for name, model in models.items():
        for path, module in model.named_modules(prefix=name, remove_duplicate=False):
            if isinstance(module, EmbeddingCollection):
                collected.update(module.children())
            parameters = torch_compat.own_parameters(module)
            for key, parameter in parameters.items():
                holders.setdefault(id(parameter), {})[f"{path}.{key}".lstrip(".")] = module
            if isinstance(module, EMBEDDINGS):
                identity = id(parameters.get("weight", module))
                embedding = found.get(identity) or found.setdefault(identity, Embedding(module.weight))
                embedding.paths[path] = module
                embedding.models = list(dict.fromkeys([*embedding.models, name]))
    known = [path for embedding in found.values() for path in embedding.paths]
    named = {path for pattern in shard or () for path in _matching(pattern, known)}
    by_storage = _tensors_by_storage(models)
    with torch_compat.without_subclass_dispatch():
        own = {embedding.name for embedding in found.values() if torch_compat.gradient_hooks(embedding.weight)}
    hooked = set().union(*control.gather(Point.SET_UP, own))  # a logger may watch the model on rank 0 alone
    for embedding in found.values():
        embedding.is_collected = not collected.isdisjoint(embedding.modules)
        is_kept = isinstance(embedding.weight, TableWeight) and embedding.weight.sharded
        embedding.required = not embedding.plain or is_kept or not named.isdisjoint(embedding.paths)
        obstacle = _obstacle(embedding) or _storage_tie(embedding, by_storage)
        if obstacle and embedding.required:
            remedy = "Leave it out of `shard`" if embedding.plain else "Use a plain nn.Embedding"
            raise ValueError(f"'{embedding.name}' cannot be sharded: {obstacle}. {remedy}, and it stays replicated.")
        if embedding.required:
            continue
        reason = obstacle or _doubt(embedding, holders.get(id(embedding.weight), {}), embedding.name in hooked)
        if shard is not None:
            embedding.why_whole = "not in `shard`"
        elif not embedding.sparse and len(embedding.models) < 2:
            embedding.why_whole = reason or "dense, and used by one model"
        else:
            embedding.why_whole = reason
    return list(found.values())


def has_own_forward(module: nn.Module) -> bool:
    original = nn.EmbeddingBag if isinstance(module, nn.EmbeddingBag) else nn.Embedding
    return getattr(module.forward, "__func__", None) is not original.forward


def _matching(pattern: str, paths: Sequence[str]) -> list[str]:
    if found := [pattern] if pattern in paths else [path for path in paths if fnmatchcase(path, pattern)]:
        return found
    raise ValueError(f"shard names {pattern!r}, which matches no embedding of this model. Choose from {paths}.")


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


class _Held(NamedTuple):
    """A parameter or a buffer, and the module that has it."""

    path: str
    module: nn.Module
    tensor: Tensor


def _tensors_by_storage(models: Mapping[str, nn.Module]) -> dict[int, list[_Held]]:
    found: dict[int, list[_Held]] = {}
    for name, model in models.items():
        for prefix, module in model.named_modules(prefix=name):
            for path, tensor in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
                if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta:
                    found.setdefault(tensor.untyped_storage().data_ptr(), []).append(_Held(path, module, tensor))
    return found


def _storage_tie(embedding: Embedding, by_storage: dict[int, list[_Held]]) -> str | None:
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
