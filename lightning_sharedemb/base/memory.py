"""How much memory can be allocated now."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch


class _CgroupNames(NamedTuple):
    """What one version of cgroups calls its figures for memory."""

    folder: str
    """Where Linux distributions and container runtimes mount it, within ``_CGROUPS``."""
    limit_file: str
    use_file: str
    prefix: str
    """That of the statistics which include a group's children."""


_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_VERSION_2 = _CgroupNames("", "memory.max", "memory.current", "")
_VERSION_1 = _CgroupNames("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
# What the kernel gives back under pressure. Shared memory counts as cache too, but is on neither list of file pages.
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


def available_bytes(device: torch.device) -> int | None:
    """Return the bytes that can be allocated on ``device`` now, or ``None`` if that is unknown.

    On the CPU that is the least of what the host has and what each enclosing cgroup, such as a container's, still
    allows. Swap does not count. On CUDA it is the free memory plus what torch has cached.
    """
    if device.type == "cpu":
        return min([*_host_room(), *_cgroup_rooms()], default=None)
    if device.type == "cuda" and torch.cuda.is_available():
        free, _ = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return None


def format_bytes(n: float) -> str:
    """Write a size in decimal units, such as ``12.8 GB``."""
    if abs(n) < 1000:
        return f"{n:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):
        n /= 1000
        if abs(n) < 999.95:
            return f"{n:.1f} {unit}"
    return f"{n / 1000:.1f} PB"


def _host_room() -> Iterator[int]:
    if match := re.search(r"^MemAvailable:\s*(\d+) kB", _read(_PROC / "meminfo"), re.MULTILINE):
        yield int(match[1]) * 1024


def _cgroup_rooms() -> Iterator[int]:
    for names, folder in _enclosing_cgroups():
        limit = _read(folder / names.limit_file)
        use = _read(folder / names.use_file)
        if limit.isdecimal():
            statistics = dict(re.findall(r"^(\w+) (\d+)$", _read(folder / "memory.stat"), re.MULTILINE))
            reclaimable = sum(int(statistics.get(names.prefix + name, 0)) for name in _RECLAIMABLE)
            held = max(int(use or 0) - reclaimable, 0)
            yield max(int(limit) - held, 0)


def _enclosing_cgroups() -> Iterator[tuple[_CgroupNames, Path]]:
    """Yield this process's memory cgroups and their parents. A container may see its own group as the topmost."""
    for controllers, group in re.findall(r"^\d+:([^:\n]*):/(.*)$", _read(_PROC / "self/cgroup"), re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            names = _VERSION_1 if controllers else _VERSION_2
            for inside in (group, *PurePosixPath(group).parents):
                yield names, _CGROUPS / names.folder / inside


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
