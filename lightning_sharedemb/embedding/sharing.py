"""Make separately built embeddings one."""

from collections.abc import Sequence

from torch import nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.discovery import EMBEDDINGS
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding, make_trainable
from lightning_sharedemb.embedding.members import AnyEmbedding
from lightning_sharedemb.embedding.module import SharedEmbedding


def share_tables(root: nn.Module, groups: Sequence[Sequence[str]]) -> None:
    """Give each group of paths the first one's weight, wherever theirs appear. A bad group changes nothing."""
    for paths in groups:
        first, *others = (_find(root, path) for path in paths)
        for path, other in zip(paths[1:], others):
            if other.weight.shape != first.weight.shape:
                raise ValueError(
                    f"share cannot join '{paths[0]}', of shape {tuple(first.weight.shape)}, with '{path}', of shape"
                    f" {tuple(other.weight.shape)}. Build both with the same num_embeddings and embedding_dim."
                )
    for paths in groups:
        for path in paths[1:]:
            _rebind(root, _find(root, path), _find(root, paths[0]))


def _find(root: nn.Module, path: str) -> AnyEmbedding:
    known = {name: part for name, part in root.named_modules(remove_duplicate=False) if isinstance(part, EMBEDDINGS)}
    if path not in known:
        raise ValueError(f"share names {path!r}, which is no embedding of these models. Choose from {list(known)}.")
    found = known[path]
    if isinstance(found, KeyedEmbedding):
        make_trainable(found)
    return found


def _rebind(root: nn.Module, old: AnyEmbedding, new: AnyEmbedding) -> None:
    """Replace the weight everywhere. A module that looks up in its own way, or is configured apart, is kept."""
    weight = old.weight
    replaces_module = _can_replace(old, new)
    for module in list(root.modules()):
        parameters = torch_compat.own_parameters(module)
        parameters.update({name: new.weight for name, parameter in parameters.items() if parameter is weight})
        if replaces_module:
            children = torch_compat.own_modules(module)
            children.update({name: new for name, child in children.items() if child is old})


def _can_replace(old: AnyEmbedding, new: AnyEmbedding) -> bool:
    if type(old) is not type(new) or type(old) not in (nn.Embedding, SharedEmbedding):
        return False
    if repr(old) != repr(new) or getattr(old, "optimizer", None) is not None:
        return False
    return getattr(old, "growable", False) == getattr(new, "growable", False)
