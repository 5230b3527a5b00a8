"""The Triton kernels, each variant of which must pass its trial before its first use. If not, the reference serves."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_sharedemb.kernels import cuda, reference, store_trials, trial, trials
from lightning_sharedemb.kernels.arguments import (
    BagRange,
    Bags,
    Check,
    Formula,
    IdRange,
    Pooling,
    Rounding,
    SplitRows,
    Target,
    Targets,
    Term,
    Unique,
)
from lightning_sharedemb.kernels.caching import Cache
from lightning_sharedemb.kernels.cuda.tiles import bits_for
from lightning_sharedemb.kernels.key_index import Admission, KeyIndex
from lightning_sharedemb.kernels.softmax import LogitGradient, Samples, Summary
from lightning_sharedemb.kernels.trial import RowFormat, Trial


def locate(ids: Tensor, ranges: tuple[IdRange, ...], check: Check) -> Tensor:
    return _version(trials.look_up, ids, _up_to(len(ranges)), None, None).locate(ids, ranges, check)


def look_up(
    source: Tensor, ids: Tensor, ranges: tuple[IdRange, ...], check: Check, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    version = _version(trials.look_up, ids, _up_to(len(ranges)), _format(source), dtype)
    return version.look_up(source, ids, ranges, check, dtype)


def bound_bags(addresses: Tensor, offsets: Tensor, ranges: tuple[BagRange, ...], check: Check) -> Tensor:
    return _version(trials.bound_bags, addresses, _up_to(len(ranges))).bound_bags(addresses, offsets, ranges, check)


def unique(addresses: Tensor, owners: int, last: int) -> Unique:
    return _version(trials.unique, addresses, owners, last, addresses.dim()).unique(addresses, owners, last)


def gather_into(out: Tensor, source: Tensor, addresses: Tensor, step: int) -> None:
    _version(trials.gather, addresses, _format(source), out.dtype, step, False).gather_into(
        out, source, addresses, step
    )


def gather_split(out: Tensor, rows: SplitRows, addresses: Tensor, step: int) -> None:
    version = _version(trials.gather, addresses, _format(rows.first), out.dtype, step, True)
    version.gather_split(out, rows, addresses, step)


def pool(source: Tensor, addresses: Tensor, bags: Bags, dtype: torch.dtype) -> tuple[Tensor, Pooling]:
    version = _version(trials.pool, addresses, _format(source), dtype, *_of_bags(bags), False)
    return version.pool(source, addresses, bags, dtype)


def pool_split(rows: SplitRows, addresses: Tensor, bags: Bags, dtype: torch.dtype) -> tuple[Tensor, Pooling]:
    version = _version(trials.pool, addresses, _format(rows.first), dtype, *_of_bags(bags), True)
    return version.pool_split(rows, addresses, bags, dtype)


def sum_rows(out: Tensor, inverse: Tensor, terms: Sequence[Term]) -> None:
    _version(trials.sums, inverse, *_of_terms(terms), None).sum_rows(out, inverse, terms)


def coalesce(addresses: Tensor, terms: Sequence[Term], most: int) -> tuple[Tensor, Tensor]:
    return _version(trials.sums, addresses, *_of_terms(terms), addresses.dim()).coalesce(addresses, terms, most)


def squared_norms(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...]) -> Tensor:
    variant = values.shape[1], values.dtype, len(firsts), addresses is not None, False
    return _version(trials.norms, values, *variant).squared_norms(addresses, values, firsts)


def check_sums(addresses: Tensor | None, values: Tensor, firsts: tuple[int, ...], check: Check) -> None:
    variant = values.shape[1], values.dtype, len(firsts), addresses is not None, True
    _version(trials.norms, values, *variant).check_sums(addresses, values, firsts, check)


def check_finite(norms: Tensor, check: Check) -> None:
    _version(trials.check_finite, norms).check_finite(norms, check)


def update(
    formula: Formula,
    addresses: Tensor,
    grad: Tensor,
    targets: Targets,
    record: Tensor,
    rounding: Rounding | None,
    places: Tensor | None,
) -> None:
    first, rates = targets[0]
    is_aligned = all(target.is_aligned for target, _ in targets)
    has_one_rate = all(own == rates for _, own in targets)
    rounds = None if rounding is None else (rounding.keys is not None, rounding.overflow is not None)
    layout = _format(first.rows), _up_to(len(targets)), first.step, first.rows.stride(0), is_aligned
    version = _version(trials.update, addresses, formula, *layout, has_one_rate, places is not None, rounds)
    version.update(formula, addresses, grad, targets, record, rounding, places)


def find_cached(cache: Cache, addresses: Tensor, bases: tuple[tuple[int, int], ...], hits: Tensor | None) -> Tensor:
    variant = cache.tags.shape[1], cache.step, _up_to(len(bases)), hits is not None
    return _version(store_trials.find_cached, addresses, *variant).find_cached(cache, addresses, bases, hits)


def refill(cache: Cache, addresses: Tensor, targets: Sequence[Target], number: int) -> None:
    state = len(cache.state), tuple(cache.state.shape[2:]), cache.state.dtype
    layout = cache.tags.shape[1], cache.step, _up_to(len(targets)), all(target.is_aligned for target in targets)
    version = _version(store_trials.refill, addresses, _format(targets[0].rows), *state, *layout)
    version.refill(cache, addresses, targets, number)


def read_keys(out: Tensor, index: KeyIndex, pairs: Tensor, copies: bool) -> Tensor:
    version = _version(store_trials.read_keys, pairs, _format(index.rows), out.dtype, copies)
    return version.read_keys(out, index, pairs, copies)


def admit(index: KeyIndex, pairs: Tensor, step: Admission) -> Tensor:
    dtype = step.fills.dtype if step.state else None
    return _version(store_trials.admit, pairs, _format(index.rows), dtype).admit(index, pairs, step)


def enter_keys(index: KeyIndex, entries: Tensor) -> None:
    _version(store_trials.enter_keys, entries).enter_keys(index, entries)


def summarize(rows: Tensor, samples: Samples, with_rows: bool) -> Summary:
    version = _version(trials.summarize, samples.hidden, *_of_samples(samples), with_rows)
    return version.summarize(rows, samples, with_rows)


def add_gradients(
    rows: Tensor, samples: Samples, logit_gradient: LogitGradient, of_rows: Tensor | None, of_bias: Tensor | None
) -> None:
    variant = *_of_samples(samples), of_rows is not None, of_bias is not None, len(logit_gradient.of_all) > 0
    version = _version(trials.add_gradients, samples.hidden, *variant)
    version.add_gradients(rows, samples, logit_gradient, of_rows, of_bias)


def _version(test: Trial, beside: Tensor, *variant: Any) -> ModuleType:
    """Under deterministic algorithms some kernels give way to the reference, so a trial there proves less."""
    return _after_trial(test, beside.device, torch.are_deterministic_algorithms_enabled(), variant)


@functools.cache
def _after_trial(test: Trial, device: torch.device, _: bool, variant: tuple[Any, ...]) -> ModuleType:
    passes = trial.passes(functools.partial(trial.compare_with_reference, test, cuda, device, *variant))
    return cuda if passes else reference


def _format(rows: Tensor) -> RowFormat:
    return RowFormat(rows.shape[1], rows.dtype, rows.is_cpu)


def _up_to(entries: int) -> int:
    """The most entries that the same variant can search."""
    return 1 << bits_for(max(entries, 1))


def _of_bags(bags: Bags) -> tuple[bool, bool, bool]:
    return bags.bounds is not None, bags.weights is not None, bags.mean


def _of_terms(terms: Sequence[Term]) -> tuple[int, torch.dtype, int]:
    return terms[0].grad.shape[1], terms[0].grad.dtype, _up_to(len([term for term in terms if term.ids]))


def _of_samples(samples: Samples) -> tuple[int, torch.dtype, bool]:
    return samples.hidden.shape[1], samples.hidden.dtype, len(samples.bias) > 0
