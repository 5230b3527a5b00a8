"""What torch's operators do with their arguments, as far as rows are concerned."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.torch_compat import Operator

aten = torch.ops.aten

# torch tags the other elementwise operators.
_ELEMENTWISE = {"copy", "fill", "zero", "_to_copy", "floor_divide"}
_ALONG_DIMS = {
    *("linalg_vector_norm", "norm", "sum", "mean", "amax", "amin", "std", "var", "prod", "logsumexp", "any", "all"),
    *("cumsum", "cumprod", "_softmax", "_log_softmax"),
}
# By the name of the argument that has the index. It selects along the first dimension, unless `dim` says otherwise.
_INDEXED = {
    **dict.fromkeys(("index_select", "index_copy", "index_add", "index_fill", "index_reduce"), "index"),
    **dict.fromkeys(("index", "index_put", "_index_put_impl", "embedding", "_embedding_bag_forward_only"), "indices"),
}
_GIVE_ALL_ROWS = {"index_copy", "index_add", "index_fill", "index_reduce", "index_put", "_index_put_impl"}
"""Only in place can these do without the rows that the index does not name."""
_OF_LAYERS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_addmm_activation", "_to_copy"}
_TORCH = ("aten", "prims", "c10d", "torch_nn")


class Call(NamedTuple):
    """An operator, and its arguments by name."""

    operator: Operator
    arguments: dict[str, Any]

    @classmethod
    def of(cls, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> "Call":
        names = (argument.name for argument in torch_compat.schema(operator).arguments)
        return cls(operator, dict(zip(names, args), **kwargs))

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__

    @property
    def family(self) -> str:
        """The name that it shares with its in-place and list forms."""
        return self.name.removeprefix("_foreach_").rstrip("_")

    @property
    def use(self) -> str:
        return f"`{self.operator.name() if self.is_foreign else self.name}`"

    @property
    def first(self) -> Any:
        return torch_compat.leaves(next(iter(self.arguments.values())))[0]

    def run(self) -> Any:
        arguments = dict(self.arguments)
        schema = torch_compat.schema(self.operator).arguments
        positional = [arguments.pop(each.name, each.default_value) for each in schema if not each.kwarg_only]
        return self.operator(*positional, **arguments)

    def with_each(self, kind: Any, change: Callable[[Any], Any]) -> "Call":
        """An argument that is given twice is changed once."""
        originals = {id(value): value for value in self.all(kind)}
        changed = {key: change(value) for key, value in originals.items()}
        return Call(self.operator, torch_compat.map_only(kind, lambda value: changed[id(value)], self.arguments))

    def with_arguments(self, /, **arguments: Any) -> "Call":
        return Call(self.operator, self.arguments | arguments)

    def all(self, kind: Any) -> list[Any]:
        return [value for value in torch_compat.leaves(self.arguments) if isinstance(value, kind)]

    def written(self) -> list[Any]:
        """The arguments that it changes."""
        schema = torch_compat.schema(self.operator).arguments
        names = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        return torch_compat.leaves([self.arguments.get(name) for name in names])

    @property
    def returns_one_tensor(self) -> bool:
        kinds = [str(result.type) for result in torch_compat.schema(self.operator).returns]
        return kinds == ["Tensor"] or (self.name.startswith("_foreach_") and len(kinds) == 1)

    @property
    def is_of_a_layer(self) -> bool:
        """Whether a linear layer reads its weight with it, under autocast too."""
        return self.name in _OF_LAYERS

    @property
    def is_foreign(self) -> bool:
        """Whether it is another library's, so that only its schema tells what it does with its arguments."""
        return self.operator.namespace not in _TORCH

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def is_elementwise(self) -> bool:
        return _is_elementwise(self.family)

    @property
    def reads_only_shapes(self) -> bool:
        return self.name.startswith("new_") or self.name.endswith("_like") or self.name == "is_same_size"

    def keeps_rows_apart(self, dimensions: int) -> bool:
        """Whether each entry along the first dimension of the result comes from the same entry of the arguments."""
        dims = [dim % max(dimensions, 1) for dim in torch_compat.leaves(self.arguments.get("dim")) if dim is not None]
        if self.name in _ALONG_DIMS or self.name in ("cumsum_", "cumprod_"):
            return bool(dims) and 0 not in dims
        return self.is_elementwise or (self.family == "renorm" and dims == [0])

    def row_index(self) -> Tensor | None:
        """The tensor that selects entries along the first dimension of the first argument, if there is one."""
        if self.family not in _INDEXED or self.arguments.get("dim", 0) != 0:
            return None
        if self.family in _GIVE_ALL_ROWS and not self.name.endswith("_"):
            return None
        return torch_compat.leaves(self.arguments[_INDEXED[self.family]])[0]

    def with_row_index(self, index: Tensor) -> "Call":
        name = _INDEXED[self.family]
        given = self.arguments[name]
        if isinstance(given, list | tuple):
            return self.with_arguments(**{name: [index, *given[1:]]})
        return self.with_arguments(**{name: index})

    def one_by_one(self) -> Iterator["Call"]:
        """A ``_foreach`` call for each entry of its lists."""
        lists = {}
        for name, value in self.arguments.items():
            if isinstance(value, list | tuple) or name == "scalars":
                lists[name] = value
        first_list = next(iter(lists.values()))
        for place in range(len(first_list)):
            yield self.with_arguments(**{name: values[place : place + 1] for name, values in lists.items()})


@functools.cache
def _is_elementwise(family: str) -> bool:
    forms = getattr(aten, family, None)
    if forms is None or family in ("max", "min", "equal"):
        return False
    return family in _ELEMENTWISE or any(torch.Tag.pointwise in getattr(forms, name).tags for name in forms.overloads())
