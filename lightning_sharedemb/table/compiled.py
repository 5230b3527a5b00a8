"""Lookups in the graph of ``torch.compile``: one operator reads the rows, and another records their gradient.

A graph holds only tensors and constants. So a table enters it as its *anchor*, a tensor of one number whose storage
knows the table, and the lookup's trace reaches backward on the storage of a *ticket*. The second operator returns an
anchor's gradient, so that no compiler drops it.

Both operators run Python, which the replay of a CUDA graph would leave out. Their tag keeps them between such graphs.
"""

import ast
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from lightning_sharedemb.base import torch_compat
from lightning_sharedemb.base.compiling import never_compiled
from lightning_sharedemb.table import backward
from lightning_sharedemb.table.backward import Trace
from lightning_sharedemb.table.batch import batch_of_columns, batches_of, converted, torch_pools
from lightning_sharedemb.table.features import Feature, Input
from lightning_sharedemb.table.reading import Lookup, read

_library = torch.library.Library("sharedemb", "DEF")
_library.define(
    "look_up(Tensor[] anchors, Tensor[] ids, Tensor?[] offsets, Tensor?[] weights, str options, bool as_columns)"
    " -> Tensor[]",
    tags=torch.Tag.cudagraph_unsafe,
)
_library.define("record(Tensor ticket, Tensor?[] grads, int call) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
_calls = itertools.count()


class _Constants(NamedTuple):
    """What is constant about a feature. Under the mode ``"max"`` the operator leaves the pooling to torch."""

    width: int
    padding_idx: int | None
    mode: str | None
    name: str | int | None
    include_last_offset: bool


class _Ticket(NamedTuple):
    """What backward needs of one call."""

    traces: Sequence[Trace]
    places: Sequence[Sequence[int]]
    """Those of each trace's features among the call's."""
    joined_widths: Sequence[int] = ()
    """If the outputs of several traces were put side by side."""


def anchor_for(bind: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """``bind`` is the weight's method that gives a ``BoundLookup``. The anchor does not keep the weight alive."""
    with torch.inference_mode(False):
        anchor = torch.zeros(1, dtype=dtype, device=device, requires_grad=True)
    vars(anchor.untyped_storage())["bind"] = weakref.WeakMethod(bind)
    anchor.register_post_accumulate_grad_hook(_drop_gradient)
    return anchor


@never_compiled
def _drop_gradient(anchor: Tensor) -> None:
    """It means nothing, and may lie in the memory of a CUDA graph, which the next pass could not add to.

    A compiler that saw this would drop the operator that makes the gradient.
    """
    anchor.grad = None


# What the compiler traces


def look_up_each(features: Sequence[Feature], inputs: Sequence[Input]) -> list[Tensor]:
    by_torch = [torch_pools(feature.mode, given.weights) for feature, given in zip(features, inputs)]
    found = _in_graph(
        [_anchor_of(feature) for feature in features],
        [given.ids for given in inputs],
        [given.offsets for given in inputs],
        [None if later or given.weights is None else given.weights.detach() for given, later in zip(inputs, by_torch)],
        _text(
            [
                (each, "max" if later else each.mode, given.include_last_offset)
                for each, given, later in zip(features, inputs, by_torch)
            ]
        ),
        False,
    )
    results = []
    for rows, feature, given, is_later in zip(found, features, inputs, by_torch):
        rows = (rows if feature.trainable else rows.detach()).to(feature.dtype)
        results.append(_pooled(rows, feature, given) if is_later else rows)
    return results


def look_up_columns(features: Sequence[Feature], ids: Tensor, weights: Tensor | None) -> Tensor | None:
    first = features[0]
    for each in features:
        if (each.mode, each.trainable, each.dtype) != (first.mode, first.trainable, first.dtype):
            return None
    if torch_pools(first.mode, weights) or (weights is not None and first.mode != "sum"):
        return None
    anchors = [_anchor_of(feature) for feature in features]
    options = _text([(feature, feature.mode, False) for feature in features])
    (rows,) = _in_graph(anchors, [ids], [None], [weights if weights is None else weights.detach()], options, True)
    return rows.to(first.dtype)


def _anchor_of(feature: Feature) -> Tensor:
    anchor = feature.table.anchor
    assert anchor is not None
    return anchor if feature.trainable else anchor.detach()


def _text(uses: Sequence[tuple[Feature, str | None, bool]]) -> str:
    """The options of each feature, with a mode and ``include_last_offset``, in a form that an operator can take."""
    text = ""
    for feature, mode, include_last_offset in uses:
        width, padding_idx = operator.index(feature.table.width), feature.padding_idx  # which fixes a symbolic number
        padding_idx = None if padding_idx is None else operator.index(padding_idx)
        name = feature.name if feature.name is None or type(feature.name) is int else str(feature.name)
        text += f"({width}, {padding_idx}, {mode!r}, {name!r}, {bool(include_last_offset)}),"
    return text


def _pooled(rows: Tensor, feature: Feature, given: Input) -> Tensor:
    """The operator has checked the offsets. With ``padding_idx``, torch's function would fix the number of ids."""
    ids, offsets, weights, include_last_offset = given
    if include_last_offset and offsets is not None:  # On the CPU, torch would give the last bag the ids after it.
        return _pooled(rows, feature, given._replace(include_last_offset=False))[:-1]
    places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    options: dict[str, Any] = {"offsets": offsets}
    if feature.padding_idx is None:
        return F.embedding_bag(places, rows, mode=str(feature.mode), per_sample_weights=weights, **options)
    is_padding = (ids == feature.padding_idx % feature.table.count).reshape(-1, 1)
    if weights is not None:
        return F.embedding_bag(
            places, rows.masked_fill(is_padding, 0), mode="sum", per_sample_weights=weights, **options
        )
    counts = F.embedding_bag(places, (~is_padding).to(rows.dtype), mode="sum", **options)
    return F.embedding_bag(places, rows.masked_fill(is_padding, -torch.inf), mode="max", **options).where(counts > 0, 0)


@torch.compiler.allow_in_graph
def _in_graph(anchors: list[Tensor], *arguments: Any) -> Sequence[Tensor]:
    return _Record.apply(arguments, *anchors)


class _Record(torch.autograd.Function):
    """Makes one operator the backward of the other."""

    @staticmethod
    @override
    def forward(ctx: Any, arguments: Sequence[Any], *anchors: Tensor) -> tuple[Tensor, ...]:
        *rows, ticket = torch.ops.sharedemb.look_up(anchors, *arguments)
        ctx.set_materialize_grads(False)  # An output that is not used gives no gradient, which differs from zeros.
        ctx.save_for_backward(ticket)
        return tuple(rows)

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        returned: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        returned[ctx.needs_input_grad.index(True)] = torch.ops.sharedemb.record(*ctx.saved_tensors, grads, next(_calls))
        return tuple(returned)


# The operators


@functools.lru_cache(1024)
def _options_in(text: str) -> list[_Constants]:
    return [_Constants(*each) for each in ast.literal_eval(text)]


def _shapes(
    ids: Sequence[Tensor], offsets: Sequence[Tensor | None], text: str, as_columns: bool
) -> list[tuple[int, ...]]:
    if as_columns:
        return [(ids[0].shape[0], sum(options.width for options in _options_in(text)))]
    shapes = []
    for some, starts, options in zip(ids, offsets, _options_in(text)):
        if options.mode is None:
            shapes.append((*some.shape, options.width))
        elif options.mode == "max":
            shapes.append((some.numel(), options.width))
        else:
            bags = some.shape[0] if starts is None else starts.shape[0] - int(options.include_last_offset)
            shapes.append((bags, options.width))
    return shapes


def _fake_look_up(
    anchors: list[Tensor],
    ids: list[Tensor],
    offsets: list[Tensor | None],
    weights: list[Tensor | None],
    text: str,
    as_columns: bool,
) -> list[Tensor]:
    shapes = _shapes(ids, offsets, text, as_columns)
    rows = [some.new_empty(shape, dtype=anchor.dtype) for some, shape, anchor in zip(ids, shapes, anchors)]
    return [*rows, anchors[0].new_empty(1, dtype=torch.int64)]


def _look_up(
    anchors: list[Tensor],
    ids: list[Tensor],
    offsets: list[Tensor | None],
    weights: list[Tensor | None],
    text: str,
    as_columns: bool,
) -> list[Tensor]:
    all_options, shapes = _options_in(text), _shapes(ids, offsets, text, as_columns)
    known = [vars(anchor.untyped_storage()) for anchor in anchors]
    features = [each["bind"]()(*options[1:4]).feature for each, options in zip(known, all_options)]
    widths = []
    if as_columns and (batch := batch_of_columns(features, ids[0], weights[0])):
        batches, places = [batch], [[0]]
    else:
        if as_columns:
            widths = [options.width for options in all_options]
            columns = zip(ids[0].unbind(1), itertools.repeat(None) if weights[0] is None else weights[0].unbind(1))
            inputs = [Input(some, None, factors) for some, factors in columns]
        else:
            lasts = [options.include_last_offset for options in all_options]
            inputs = list(map(Input, ids, offsets, weights, lasts))
        batches, places = batches_of(features, inputs)
    found: dict[int, Tensor] = {}
    traces = []
    for some, (parts, trace) in zip(places, read(batches, Lookup.traced)):
        are_apart = len(parts) == 1 or widths  # No outputs of an operator may share memory.
        found.update(zip(some, parts if are_apart else map(Tensor.clone, parts)))
        traces.append(trace.before_backward() if trace.features[0].trainable else trace)
    rows = [found[place] for place in range(len(found))]
    if widths:
        rows = [torch.cat(rows, 1)]
    ticket = anchors[0].new_empty(1, dtype=torch.int64)
    vars(ticket.untyped_storage())["lookup"] = _Ticket(traces, places, widths)
    results = [
        converted(torch_compat.reshaped(each, shape), some.device, anchor.dtype)
        for each, shape, some, anchor in zip(rows, shapes, ids, anchors)
    ]
    return [*results, ticket]


def _fake_record(ticket: Tensor, grads: list[Tensor | None], call: int) -> Tensor:
    return ticket.new_zeros(1, dtype=torch.float32)


def _record(ticket: Tensor, grads: list[Tensor | None], call: int) -> Tensor:
    """``call`` keeps a compiler from taking two equal calls for one."""
    lookup = vars(ticket.untyped_storage()).get("lookup")
    if lookup is None:
        raise RuntimeError(
            "A compiled lookup's backward got a copy of what its forward saved, as hooks for saved tensors make. Leave"
            " those out, or keep the lookup out of the graph with `torch.compiler.disable`."
        )
    if lookup.joined_widths:
        assert grads[0] is not None
        grads = list(grads[0].split(lookup.joined_widths, 1))
    for trace, places in zip(lookup.traces, lookup.places):
        store = trace.group.store
        own: list[Tensor | None] = []
        for place in places:
            if (grad := grads[place]) is not None:
                grad = converted(grad.reshape(-1, store.width), trace.addresses.device, store.dtype)
            own.append(grad)
        backward.send(trace, own, None)
    return _fake_record(ticket, grads, call)


_library.impl("look_up", _look_up, "CompositeExplicitAutograd")
_library.impl("record", _record, "CompositeExplicitAutograd")
torch.library.register_fake("sharedemb::look_up", _fake_look_up, lib=_library)
torch.library.register_fake("sharedemb::record", _fake_record, lib=_library)
