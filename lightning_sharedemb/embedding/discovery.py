"""Find a model's embeddings, and decide which of them to shard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharedemb import torch_compat
from lightning_sharedemb.embedding.collection import EmbeddingCollection
from lightning_sharedemb.embedding.module import SharedEmbedding
from lightning_sharedemb.embedding.weight import TableWeight

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


@dataclass(eq=False)
class Embedding:
    """One weight, with every embedding module that holds it."""

    weight: Tensor
    paths: dict[str, nn.Embedding | nn.EmbeddingBag] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    required: bool = False
    """Whether the user asked for sharding, so that it is an error to leave the table whole."""
    why_whole: str | None = None
    is_collected: bool = False
    """Whether it is in an EmbeddingCollection. Other tables promise that rank 0 owns id 0."""

    @property
    def name(self) -> str:
        return next(iter(self.paths))

    @property
    def modules(self) -> list[nn.Embedding | nn.EmbeddingBag]:
        return list(dict.fromkeys(self.paths.values()))

    @property
    def sparse(self) -> bool:
        return all(module.sparse for module in self.modules)

    @property
    def plain(self) -> bool:
        return not any(isinstance(module, SharedEmbedding) for module in self.modules)

    @property
    def make_optimizer(self) -> object:
        return next((m.optimizer for m in self.modules if isinstance(m, SharedEmbedding) and m.optimizer), None)


def find_embeddings(models: Mapping[str, nn.Module], shard: Sequence[str] | None) -> list[Embedding]:
    """All embeddings of ``models``, in order. Those to shard have no ``why_whole``."""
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
    if unknown := [path for path in shard or () if path not in known]:
        raise ValueError(f"shard names {unknown[0]!r}, which is no embedding of this model. Choose from {known}.")
    by_storage = _tensors_by_storage(models)
    for embedding in found.values():
        embedding.is_collected = not collected.isdisjoint(embedding.modules)
        embedding.required = not embedding.plain or any(path in embedding.paths for path in shard or ())
        obstacle = _obstacle(embedding, holders.get(id(embedding.weight), {})) or _storage_tie(embedding, by_storage)
        if obstacle and embedding.required:
            remedy = "Leave it out of `shard`" if embedding.plain else "Use a plain nn.Embedding"
            raise ValueError(f"'{embedding.name}' cannot be sharded: {obstacle}. {remedy}, and it stays replicated.")
        if embedding.required:
            continue
        if shard is not None:
            embedding.why_whole = "not in `shard`"
        elif not embedding.sparse and len(embedding.models) < 2:
            embedding.why_whole = obstacle or "dense, and used by one model"
        else:
            embedding.why_whole = obstacle
    return list(found.values())


def _obstacle(embedding: Embedding, holders: dict[str, nn.Module]) -> str | None:
    for module in embedding.modules:
        original = nn.EmbeddingBag if isinstance(module, nn.EmbeddingBag) else nn.Embedding
        if "weight" not in torch_compat.own_parameters(module):
            return "its weight is parametrized"
        if (
            not isinstance(module, SharedEmbedding)
            and getattr(module.forward, "__func__", None) is not original.forward
        ):
            return f"{type(module).__name__} has its own forward"
        if module.max_norm is not None:
            return "it sets max_norm"
        if module.scale_grad_by_freq:
            return "it sets scale_grad_by_freq"
    for path, holder in holders.items():
        if not isinstance(holder, EMBEDDINGS):
            return f"its weight is tied to {path} of a {type(holder).__name__}"
    if type(embedding.weight) not in (nn.Parameter, TableWeight):
        return f"its weight is a {type(embedding.weight).__name__}"
    if not embedding.weight.is_floating_point() or embedding.weight.numel() == 0:
        return "it holds no floating-point numbers"
    if torch_compat.has_gradient_hooks(embedding.weight):
        return "its weight has gradient hooks"
    return None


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
