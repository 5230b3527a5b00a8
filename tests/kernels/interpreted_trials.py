"""The trials of the Triton kernels, under its interpreter. `test_triton.py` runs this file in a new Python."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_sharedemb import kernels
from lightning_sharedemb.kernels import cuda, dispatch, trial
from lightning_sharedemb.kernels.arguments import IdRange, Rounding
from lightning_sharedemb.kernels.cuda import tried
from lightning_sharedemb.kernels.cuda.launch import Kernel
from tests.kernels.test_contracts import new_check, target_of, update
from tests.kernels.test_stores import call_the_stores
from tests.kernels.test_triton import call_every_converting_kernel, call_every_kernel, call_the_softmax
from tests.support.sweeps import SOAK


@pytest.fixture(autouse=True)
def with_trials(monkeypatch):
    monkeypatch.setattr(dispatch, "_choose", lambda *_: tried)
    tried._after_trial.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A Triton kernel failed")
        yield


CASES = [
    ("all", torch.float32, 12),
    ("unaligned", torch.float16, 3),
    ("converting", torch.bfloat16, 5),
    ("softmax", torch.bfloat16, 8),
    ("stores", torch.float16, 8),
]
if SOAK:
    CASES += [("all", torch.bfloat16, 1), ("all", torch.float16, 1100), ("converting", torch.float16, 64)]
    CASES += [
        ("softmax", dtype, width) for dtype in (torch.float32, torch.float16, torch.bfloat16) for width in (1, 100, 300)
    ]


@pytest.mark.parametrize(("which", "dtype", "width"), CASES, ids=str)
def test_no_variant_is_launched_before_a_trial_has_launched_it(monkeypatch, which, dtype, width):
    run, passes, launched, in_trial = Kernel.run, trial.passes, set(), []

    def noted(kernel, programs, device, args, *options):
        variant = kernel.name, kernel.variant(args), *options
        assert in_trial or variant in launched
        launched.add(variant)
        run(kernel, programs, device, args, *options)

    def marked(attempt):
        in_trial.append(attempt)
        return passes(attempt) and in_trial.pop()

    monkeypatch.setattr(Kernel, "run", noted)
    monkeypatch.setattr(trial, "passes", marked)
    table, ids, state = torch.ones(4, width, dtype=dtype), torch.arange(4), torch.get_rng_state()
    if which == "unaligned":
        table = torch.ones(5, width, dtype=dtype)[1:]
        call_the_softmax(table, ids)
        update("adam", table, [table.clone()] * 2, ids, table.clone())
    elif which == "softmax":
        call_the_softmax(table, ids)
    else:
        calls = {"all": call_every_kernel, "converting": call_every_converting_kernel, "stores": call_the_stores}
        calls[which](table, ids, new_check("cpu"))
    assert len(launched) >= 2 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda: None, "updated rows differ"), (lambda: 1 / 0, "division by zero")]
)
def test_only_the_variant_that_fails_its_trial_gives_way_to_the_reference(monkeypatch, fault, reason):
    original, widths = cuda.update, []

    def broken(formula, addresses, grad, *others):
        widths.append(grad.shape[1])
        return fault() if grad.shape[1] == 5 else original(formula, addresses, grad, *others)

    monkeypatch.setattr(cuda, "update", broken)
    with pytest.warns(UserWarning, match=f"{reason}.*slower torch ops"):
        for width in (4, 5, 4, 5):
            update("sgd", table := torch.zeros(2, width), (), torch.arange(2), torch.ones(2, width), lr=1)
            assert table.eq(-1).all()
    assert widths == [4, 4, 5, 4]


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16], ids=str)
def test_a_trial_sees_rows_that_were_rounded_with_other_bits(monkeypatch, storage):
    original = cuda.update
    monkeypatch.setattr(cuda, "update", lambda *args: original(*args[:5], args[5]._replace(id_step=1), None))
    formula, target = target_of("sgd", torch.zeros(2, 3, dtype=storage), ())
    with pytest.warns(UserWarning, match="updated rows differ"):
        kernels.update(
            formula, torch.arange(2), torch.ones(2, 3), [target], torch.zeros(3).long(), Rounding((1,), (0,), 1)
        )


def test_a_dispatch_mode_sees_the_same_operators_with_and_without_a_trial():
    """Selective checkpointing relies on that."""

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen[-1].append(operator)
            return operator(*args, **kwargs or {})

    seen, table, ids, check = [], torch.ones(4, 3), torch.arange(4), new_check("cpu")
    for _ in range(2):
        seen.append([])
        with Noting():
            kernels.look_up(table, ids, (IdRange(1, 4, 0, 3),), check)
    assert seen[0] and seen[0] == seen[1]
