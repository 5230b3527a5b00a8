"""Available memory, read from made-up /proc and cgroup trees."""

import sys

import pytest
import torch

from lightning_sharedemb.base import memory
from lightning_sharedemb.base.memory import available_bytes, format_bytes

HOST = 1000 * 1024


@pytest.fixture
def available(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "cgroup")

    def build(cgroup, files):
        tree = {
            "proc/meminfo": "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:    1000 kB",
            "proc/self/cgroup": cgroup,
            **{f"cgroup/{name}": text for name, text in files.items()},
        }
        for name, text in tree.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return available_bytes(torch.device("cpu"))

    return build


def test_the_host_decides_without_a_lower_limit(available):
    assert available("0::/a", {"a/memory.max": "max", "a/memory.current": 5}) == HOST
    assert available("0::/a", {"a/memory.max": 10 * HOST, "a/memory.current": 5}) == HOST
    assert available("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}) == HOST


def test_file_cache_is_available_and_shared_memory_is_not(available):
    statistics = "anon 100\nfile 500\nshmem 200\nactive_file 120\ninactive_file 180\nslab_reclaimable 10"
    assert available("0::/", {"memory.max": 1000, "memory.current": 610, "memory.stat": statistics}) == 700


def test_the_tightest_enclosing_group_decides(available):
    files = {"a/b/memory.max": 500, "a/b/memory.current": 100, "a/memory.max": 900, "a/memory.current": 850}
    assert available("0::/a/b/c", {**files, "other/memory.max": 1}) == 50


def test_a_cgroup_of_version_1_counts_the_cache_of_its_children(available):
    files = {
        "memory/a/memory.limit_in_bytes": 1000,
        "memory/a/memory.usage_in_bytes": 600,
        "memory/a/memory.stat": "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 50",
    }
    assert available("5:cpu,cpuacct:/x\n4:memory:/a\n0::/", files) == 650


@pytest.mark.parametrize("line", ["4:memory:/docker/abc", "4:memory:/", "4:hugetlb,memory:/docker/abc"])
def test_a_container_sees_its_group_at_the_mount_point(available, line):
    files = {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 1}
    assert available(line, files) == 999


def test_use_above_the_limit_leaves_nothing(available):
    assert available("0::/", {"memory.max": 10, "memory.current": 20}) == 0


def test_available_memory_is_none_where_it_is_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    assert available_bytes(torch.device("cpu")) is None
    assert available_bytes(torch.device("meta")) is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_this_host_tells_its_available_memory():
    assert available_bytes(torch.device("cpu")) > 0


def test_cuda_counts_what_torch_has_cached(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 50)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 20)
    assert available_bytes(torch.device("cuda", 0)) == 130


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (999, "999 B"),
        (1000, "1.0 kB"),
        (999_999, "1.0 MB"),
        (12_800_000_000, "12.8 GB"),
        (10**15, "1.0 PB"),
    ],
)
def test_sizes_are_written_in_decimal_units(size, text):
    assert format_bytes(size) == text
