"""Find a model's embeddings, and decide which of them to shard."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.collection import EmbeddingCollection
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding, make_trainable, plain_keys_of
from lightning_sharedemb.embedding.members import AnyEmbedding
from lightning_sharedemb.embedding.module import SharedEmbedding, has_borrowed_memory, has_sparse_gradient
from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.store.precision import Precision
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.weight.keyed.weight import KeyedWeight
from lightning_sharedemb.weight.packed import PackedWeight
from lightning_sharedemb.weight.weight import TableWeight

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag, KeyedEmbedding)
OWN_EMBEDDINGS = (SharedEmbedding, KeyedEmbedding)


@dataclass(eq=False)
class Embedding:
    """One weight, with every embedding module that holds it."""

    weight: Tensor
    paths: dict[str, AnyEmbedding] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    why_whole: str | None = None
    """Why it stays replicated, unless it is to be sharded."""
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
        return all(map(has_sparse_gradient, self.modules))

    @property
    def lazy(self) -> bool:
        """Whether every module was given ``sparse=True``. As in torch, one dense use makes the gradient dense."""
        return all(module.sparse for module in self.modules)

    @property
    def plain(self) -> bool:
        return not self.own_modules

    @property
    def own_modules(self) -> list[SharedEmbedding | KeyedEmbedding]:
        return [module for module in self.modules if isinstance(module, OWN_EMBEDDINGS)]

    @property
    def make_optimizer(self) -> object:
        makers = [module.optimizer for module in self.own_modules if module.optimizer]
        return makers[0] if makers and not self.is_average else None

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


class _ModuleTensor(NamedTuple):
    """A parameter or a buffer, and the module that holds it at some path."""

    path: str
    module: nn.Module
    tensor: Tensor


def find_embeddings(models: Mapping[str, nn.Module], shard: Sequence[str] | None, control: Control) -> list[Embedding]:
    """The embeddings of ``models`` in order, less FSDP's. Those to shard have no ``why_whole``. All ranks call it."""
    embeddings, by_memory = _walk(models)
    named = _named_paths(shard or (), embeddings)
    hooked = _names_with_hooks(embeddings, control)
    for embedding in embeddings:
        holders = by_memory[_memory_of(embedding.weight)]
        obstacle = _obstacle(embedding) or _storage_tie(embedding, holders)
        is_kept = isinstance(embedding.weight, TableWeight) and embedding.weight.sharded
        if not embedding.plain or is_kept or not named.isdisjoint(embedding.paths):
            if fsdp.holds(embedding.weight):
                raise ValueError(
                    f"'{embedding.name}' is a table to shard, and `fully_shard` has taken it. Give that only the other"
                    " layers, or pass it `ignored_params={table.weight}`."
                )
            if obstacle:
                remedy = "Leave it out of `shard`" if embedding.plain else "Use a plain nn.Embedding"
                tie = " To tie two layers, give both the same parameter." if "is tied" in obstacle else ""
                raise ValueError(
                    f"'{embedding.name}' cannot be sharded: {obstacle}. {remedy}, and it stays replicated.{tie}"
                )
        elif shard is not None:
            embedding.why_whole = "not in `shard`"
        else:
            embedding.why_whole = obstacle or _doubt(embedding, holders, embedding.name in hooked)
    return [each for each in embeddings if not fsdp.holds(each.weight)]


def is_packed(module: nn.Module) -> bool:
    """Whether an embedding is a served one whose rows are no parameter, so that nothing can train or shard it."""
    plain = plain_keys_of(module)
    return isinstance(vars(module).get("weight"), PackedWeight) or (plain is not None and plain.rows.bits is not None)


def has_own_forward(module: nn.Module) -> bool:
    original = nn.EmbeddingBag if isinstance(module, nn.EmbeddingBag) else nn.Embedding
    return getattr(module.forward, "__func__", None) is not original.forward


def _walk(models: Mapping[str, nn.Module]) -> tuple[list[Embedding], defaultdict[int, list[_ModuleTensor]]]:
    """The embeddings, and the holders of all parameters and buffers, by the memory of those."""
    found: dict[int, Embedding] = {}
    by_memory = defaultdict(list)
    collected: set[nn.Module] = set()
    for name, model in models.items():
        for path, module in model.named_modules(prefix=name, remove_duplicate=False):
            if isinstance(module, KeyedEmbedding):
                make_trainable(module)
            for key, tensor in (
                *module.named_parameters(path, recurse=False),
                *module.named_buffers(path, recurse=False),
            ):
                by_memory[_memory_of(tensor)].append(_ModuleTensor(key, module, tensor))
            if isinstance(module, EmbeddingCollection):
                collected.update(module.children())
            if isinstance(module, EMBEDDINGS) and not is_packed(module):
                # A parametrized weight is computed at each access, so its module stands for it.
                identity = id(torch_compat.own_parameters(module).get("weight", module))
                if identity not in found:
                    found[identity] = Embedding(module.weight)
                embedding = found[identity]
                embedding.paths[path] = module
                embedding.is_collected |= module in collected
                if name not in embedding.models:
                    embedding.models.append(name)
    return list(found.values()), by_memory


def _memory_of(tensor: Tensor) -> int:
    """A tensor that has no ordinary memory shares it with no other."""
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta:
        return tensor.untyped_storage().data_ptr()
    return id(tensor)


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
    if type(embedding.weight) not in (nn.Parameter, TableWeight):
        return f"its weight is a {type(embedding.weight).__name__}"
    if not embedding.weight.is_floating_point() or embedding.weight.numel() == 0:
        return "it holds no floating-point numbers"
    return None


def _doubt(embedding: Embedding, holders: Sequence[_ModuleTensor], has_hooks: bool) -> str | None:
    """Why sharding may not pay, so that it takes the user's word."""
    for module in embedding.modules:
        if has_own_forward(module):
            return f"{type(module).__name__} has its own forward"
        if module.max_norm is not None:
            return "it sets max_norm"
    for holder in holders:
        if holder.tensor is embedding.weight and not isinstance(holder.module, EMBEDDINGS):
            return f"its weight is tied to {holder.path} of a {type(holder.module).__name__}"
    if has_hooks:
        return "its weight has gradient hooks"
    return "dense, and used by one model" if not embedding.sparse and len(embedding.models) < 2 else None


def _storage_tie(embedding: Embedding, holders: Sequence[_ModuleTensor]) -> str | None:
    """Another parameter or buffer on the same memory, which sharding would untie."""
    weight = embedding.weight
    for path, module, other in holders:
        if other is not weight and weight.requires_grad and _overlap(weight, other):
            own = [*embedding.own_modules[:1], *([module] if isinstance(module, OWN_EMBEDDINGS) else [])]
            if embedding.plain or not isinstance(module, EMBEDDINGS) or not all(map(has_borrowed_memory, own)):
                return f"its weight is tied to {path}, with which it shares memory"
            weight.data = weight.data.clone()  # two tables that start from one tensor
    return None


def _overlap(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes
