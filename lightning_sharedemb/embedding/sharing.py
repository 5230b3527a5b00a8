"""Make separately built embeddings one."""

from collections.abc import Sequence

from torch import nn

from lightning_sharedemb import torch_compat
from lightning_sharedemb.embedding.discovery import EMBEDDINGS
from lightning_sharedemb.embedding.members import Member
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


def _find(root: nn.Module, path: str) -> Member:
    known = {name: part for name, part in root.named_modules(remove_duplicate=False) if isinstance(part, EMBEDDINGS)}
    if path not in known:
        raise ValueError(f"share names {path!r}, which is no embedding of these models. Choose from {list(known)}.")
    return known[path]


def _rebind(root: nn.Module, old: Member, new: Member) -> None:
    """Replace the weight everywhere. A module that looks up in its own way, or is configured apart, is kept."""
    weight = old.weight
    alike = type(old) is type(new) and type(old) in (nn.Embedding, SharedEmbedding) and repr(old) == repr(new)
    alike = alike and getattr(old, "optimizer", None) is None
    alike = alike and getattr(old, "growable", False) == getattr(new, "growable", False)
    for module in list(root.modules()):
        parameters, children = torch_compat.own_parameters(module), torch_compat.own_modules(module)
        parameters.update({name: new.weight for name, parameter in parameters.items() if parameter is weight})
        children.update({name: new for name, child in children.items() if alike and child is old})
