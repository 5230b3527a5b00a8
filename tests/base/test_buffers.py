"""Pooled memory must be reused, but never while anything can still see it."""

import copy
import functools
import io
import mmap
import multiprocessing
import pickle
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_sharedemb import kernels
from lightning_sharedemb.base import buffers
from lightning_sharedemb.transport.mapping import SharedFile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is pooled on Linux only")

SHAPE = (1000, 64)


@pytest.fixture(autouse=True)
def empty_pool():
    buffers.release()
    yield
    buffers.release()


def filled(value, shape=SHAPE):
    return buffers.empty(shape, torch.float32, "cpu").fill_(value)


@pytest.mark.parametrize("make", [buffers.empty, buffers.allocate])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 8), (3, 5), (70_001,), (20_001, 63)], ids=str)
@pytest.mark.parametrize("device", ["cpu", torch.device("cpu"), "meta"], ids=repr)
def test_buffers_are_ordinary_contiguous_tensors(make, dtype, shape, device):
    tensor = make(shape, dtype, device).fill_(1)
    assert (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype, torch.device(device))
    assert tensor.is_contiguous() and tensor._base is None
    assert tensor.untyped_storage().nbytes() == tensor.nbytes  # So torch.save writes no stale bytes.


def test_memory_is_reused_for_similar_sizes():
    address = filled(1).data_ptr()
    assert address % buffers.HUGE_PAGE == 0
    again = buffers.empty((990, 64), torch.float32, "cpu")
    assert again.data_ptr() == address and (again == 1).all()


def saved_for_backward(tensor):
    product = tensor * torch.ones(SHAPE, requires_grad=True)
    return lambda: product.grad_fn._saved_self


HOLDERS = {
    "view": lambda tensor: tensor[5:].T.clone,
    "detached": lambda tensor: tensor.detach().clone,
    "array": lambda tensor: tensor.numpy().copy,
    "storage": lambda tensor: functools.partial(torch.empty(0).set_, tensor.untyped_storage()),
    "sparse": lambda tensor: torch.sparse_coo_tensor(torch.arange(1000)[None], tensor, check_invariants=True).to_dense,
    "autograd": saved_for_backward,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_is_not_reused_while_something_refers_to_it(holder):
    read = HOLDERS[holder](filled(1))
    filled(2)
    assert (read() == 1).all()
    buffers.release()
    filled(3)
    assert (read() == 1).all()


def test_the_pool_is_bounded_and_never_lends_twice(monkeypatch):
    monkeypatch.setattr(buffers, "MAX_POOL_BYTES", 8 << 20)
    monkeypatch.setattr(buffers, "MAX_POOL_BLOCKS", 12)
    draw, live = random.Random(0), {}
    for step in range(2000):
        tensor = buffers.empty((int(2 ** draw.uniform(15, 21.2)),), torch.float32, "cpu")
        tensor[0] = step
        live[draw.randrange(16)] = step, tensor
        blocks = [loan.block for loan in buffers._pool.loans]
        assert len(blocks) <= 12 and sum(map(len, blocks)) <= 8 << 20
        if step % 10 == 0:
            assert all(tensor[0] == mark for mark, tensor in live.values())


def test_copies_of_a_pooled_tensor_keep_their_values():
    tensor, file = filled(1), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    copies = [torch.load(file), pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor), tensor.share_memory_()]
    filled(2)
    assert all(torch.equal(other, torch.ones(SHAPE)) for other in copies)


def test_a_forked_child_has_its_own_copy():
    kept = filled(1)
    free_address = filled(2).data_ptr()

    def scribble():
        inherited = bool((kept.numpy() == 1).all())
        kept.numpy()[:] = buffers.empty(SHAPE, torch.float32, "cpu").numpy()[:] = 3
        sys.exit(not inherited)

    child = multiprocessing.get_context("fork").Process(target=scribble, daemon=True)
    child.start()
    child.join(60)
    reused = buffers.empty(SHAPE, torch.float32, "cpu")
    assert child.exitcode == 0 and (kept == 1).all()
    assert reused.data_ptr() == free_address and (reused == 2).all()


def test_a_functions_result_can_be_modified_in_place():
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(context, table):
            return kernels.gather(table.detach(), torch.arange(len(table)))

        @staticmethod
        def backward(context, grad):
            return grad

    table = torch.ones(SHAPE, requires_grad=True)
    Lookup.apply(table).mul_(3).relu_().sum().backward()
    assert (table.grad == 3).all()


def test_memory_first_used_in_inference_mode_serves_training():
    with torch.inference_mode():
        address = filled(1).data_ptr()
    tensor = filled(2)
    assert tensor.data_ptr() == address and not tensor.is_inference()


def test_collapse_changes_no_value():
    file = SharedFile.new()
    file.resize(6 << 20)
    shared = torch.frombuffer(mmap.mmap(file.descriptor, 6 << 20), dtype=torch.float32)
    for tensor in (shared, torch.empty(3 << 19), torch.empty(3 << 19)[1::2], torch.empty(5), torch.empty(0)):
        expected = tensor.uniform_().clone()
        buffers.collapse(tensor)
        assert torch.equal(tensor, expected)
    buffers.collapse(torch.empty(1 << 30, device="meta"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pinned_memory_is_registered_and_kept_from_forks_only_during_the_block(monkeypatch):
    calls = []
    runtime = SimpleNamespace(
        cudaError=SimpleNamespace(success=0),
        cudaHostRegister=lambda start, size, flags: calls.append((start, size)) or 0,
        cudaHostUnregister=calls.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    rows = buffers.allocate_pages((100, 7), torch.float32)

    def is_kept_from_forks():
        mapping = Path("/proc/self/smaps").read_text().partition(f"\n{rows.data_ptr():x}-")[2]
        return " dc " in mapping.partition("VmFlags:")[2].partition("\n")[0]

    with buffers.pinned(rows):
        assert calls == [(rows.data_ptr(), 2800)] and is_kept_from_forks()
    assert calls[1:] == [rows.data_ptr()] and not is_kept_from_forks()
