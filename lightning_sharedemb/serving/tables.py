"""Find a model's tables, and the rest of its state. The kind of each table is chosen here."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.embedding.discovery import EMBEDDINGS
from lightning_sharedemb.embedding.keyed.module import KeyedEmbedding
from lightning_sharedemb.serving.fixed import HeldFixed
from lightning_sharedemb.serving.holders import HeldTable, WeightHolder
from lightning_sharedemb.serving.keyed.held import HeldKeyed
from lightning_sharedemb.serving.manifest import TableEntry
from lightning_sharedemb.transport import fsdp
from lightning_sharedemb.weight.packed import PackedWeight
from lightning_sharedemb.weight.weight import TableWeight

_WEIGHTS = (nn.Parameter, TableWeight, PackedWeight)


def holders_by_weight(root: nn.Module) -> list[dict[str, WeightHolder]]:
    """For each parameter or packed weight, where it is."""
    if not isinstance(root, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(root).__name__}. Build one, and pass that.")
    fsdp.reshard(root)
    found: defaultdict[int, dict[str, WeightHolder]] = defaultdict(dict)
    for path, module in root.named_modules(remove_duplicate=False):
        packed = {name: value for name, value in vars(module).items() if isinstance(value, PackedWeight)}
        for attribute, weight in (torch_compat.own_parameters(module) | packed).items():
            if weight is not None:
                found[id(weight)][portable(f"{path}.{attribute}".removeprefix("."))] = WeightHolder(module, attribute)
    return list(found.values())


def table_in(holders: Mapping[str, WeightHolder]) -> HeldTable | None:
    """If an embedding module looks rows up in that weight."""
    for name, holder in holders.items():
        if isinstance(holder.module, EMBEDDINGS) and holder.attribute == "weight":
            if fsdp.holds(holder.weight):
                raise TypeError(
                    f"'{name}' is an embedding under FSDP, which cannot be published or served. Leave it out of"
                    " `fully_shard`, or load a checkpoint into the model without FSDP."
                )
            if isinstance(holder.module, KeyedEmbedding):
                return HeldKeyed({name: holder, **holders})
            if type(holder.weight) in _WEIGHTS and holder.weight.is_floating_point() and holder.weight.numel():
                return HeldFixed({name: holder, **holders})
    return None


def tables_of(root: nn.Module) -> list[HeldTable]:
    return [table for table in map(table_in, holders_by_weight(root)) if table is not None]


def tables_for(root: nn.Module, entries: Sequence[TableEntry], folder: str) -> list[HeldTable]:
    """The model's table for each that was published. Weights that were one there become one here."""
    groups, tables = holders_by_weight(root), []
    for entry in entries:
        tied = [group for group in groups if not group.keys().isdisjoint(entry.names)]
        holders = {name: holder for group in tied for name, holder in group.items()}
        table = table_in(holders)
        if table is None or holders.keys() != set(entry.names):
            raise another_model(
                folder, f"it has a table under {list(entry.names)}, and this model under {list(holders)}"
            )
        for holder in holders.values():
            check_shape(entry, holder.weight.shape, table.has_keys, table.growable or entry.growable, folder)
        tables.append(table)
    return tables


def check_shape(entry: TableEntry, shape: Sequence[int], has_keys: bool, may_differ: bool, folder: str) -> None:
    """Of a weight, against the table that is published under its name. Its number of rows ``may_differ``."""
    name, width, had_keys = entry.names[0], entry.rows.width, entry.first_values is not None
    if has_keys != had_keys:
        raise another_model(folder, f"'{name}' is a KeyedEmbedding in only one of the two")
    if tuple(shape[1:]) != (width,):
        raise another_model(folder, f"its '{name}' has the width {width}, and this model's is {tuple(shape)}")
    if not (has_keys or may_differ or shape[0] == entry.count):
        detail = f"its '{name}' has {entry.count:,} rows, and this model's has {shape[0]:,}"
        raise another_model(folder, f"{detail}. Only with growable=True can a table gain rows")


def check_names(published: Iterable[str], own: Iterable[str], folder: str) -> None:
    published, own = set(published), set(own)
    if published - own:
        raise another_model(folder, f"it has {sorted(published - own)[:5]}, which this model lacks")
    if own - published:
        raise another_model(folder, f"it lacks this model's {sorted(own - published)[:5]}")


def another_model(folder: str, detail: str) -> ValueError:
    return ValueError(
        f"{folder} holds another model: {detail}. Nothing was changed.\nBuild the model as it was published, or use"
        " another folder."
    )


def portable(name: str) -> str:
    """The name that a tensor has whether or not its modules are compiled, or wrapped to recompute activations."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def other_state(root: nn.Module, tables: Sequence[HeldTable]) -> dict[str, Any]:
    """The state dict without the tables."""
    with ExitStack() as stack:
        for table in tables:
            stack.enter_context(table.hidden())
        state = root.state_dict()
    of_tables = set().union(*[table.state_names() for table in tables])
    for name in [name for name in state if portable(name) in of_tables]:
        del state[name]
    return state
