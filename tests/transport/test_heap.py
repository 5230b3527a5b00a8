"""The shared memory in which large dense gradients live."""

import os

import torch

from lightning_sharedemb.transport.heap import Heap
from lightning_sharedemb.transport.mapping import SharedArena, SharedFile


def test_the_heap_reuses_memory_only_after_its_last_view(tmp_path):
    heap = Heap(SharedArena(SharedFile(os.open(tmp_path / "heap", os.O_RDWR | os.O_CREAT))))
    first = heap.empty((100, 3), torch.float32)
    at, view = heap.offset_of(first), first[1:]
    del first
    second = heap.empty((300,), torch.float32)
    assert heap.offset_of(second) not in (at, None) and heap.offset_of(second.clone()) is None
    del view
    assert heap.offset_of(heap.empty((150,), torch.float64)) == at
