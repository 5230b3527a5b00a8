"""Kernels on the keys of a keyed table. They take NumPy arrays, run on one thread, and have no other version.

An *entry* is a key and the step of its last gradient. An *index* is a linearly probed hash table whose size is a power
of two, and holds an entry's place plus one, or zero. Another rank may change both while `find` reads them. Its result
is then thrown away, but it must end, and stay within its arrays.
"""

import numpy as np

from lightning_sharedemb.kernels.cpu.jit import integers, jit, pointer, prefetch

BLOCK = 32
"""The entries that share one lower bound on their steps, so that `expired` need not read most of them."""
_AHEAD = 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@jit
def _mix(value: int | np.uint64) -> np.uint64:
    """SplitMix64's finalizer, in which every bit changes all others. First values depend on it, so it must stay."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jit
def _home(key: int, size: int) -> np.int64:
    """Where a key's probing starts. It takes the low bits of the hash, and the owner the high ones."""
    return np.int64(_mix(key) & np.uint64(size - 1))


@jit
def owners(keys: np.ndarray, ranks: int) -> np.ndarray:
    found = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        found[i] = (_mix(keys[i]) >> np.uint64(32)) * np.uint64(ranks) >> np.uint64(32)
    return found


@jit
def by_table(pairs: np.ndarray, tables: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The keys of the pairs by table, the position that each had, and where each table's start. Holes are left out."""
    starts = np.zeros(tables + 1, np.int64)
    for i in range(len(pairs)):
        if pairs[i, 0] >= 0:
            starts[pairs[i, 0] + 1] += 1
    for table in range(tables):
        starts[table + 1] += starts[table]
    keys, positions, cursors = np.empty(starts[-1], np.int64), np.empty(starts[-1], np.int64), starts.copy()
    for i in range(len(pairs)):
        table = pairs[i, 0]
        if table >= 0:
            keys[cursors[table]] = pairs[i, 1]
            positions[cursors[table]] = i
            cursors[table] += 1
    return keys, positions, starts


@jit
def find(index: np.ndarray, entries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's place among the entries, or -1."""
    places, size, n = np.full(len(keys), -1, np.int64), len(index), len(keys)
    index_at, entries_at = pointer(np.int64(index.ctypes.data), np.uint32(0)), integers(np.int64(entries.ctypes.data))
    for i in range(n if size else 0):
        if i + 2 * _AHEAD < n:
            prefetch(index_at, _home(keys[i + 2 * _AHEAD], size), 1)
            prefetch(entries_at, 2 * (np.int64(index[_home(keys[i + _AHEAD], size)]) - 1), 1)
        at = _home(keys[i], size)
        for _ in range(size):
            place = np.int64(index[at]) - 1
            if not 0 <= place < len(entries):
                break
            if entries[place, 0] == keys[i]:
                places[i] = place
                break
            at = (at + 1) & (size - 1)
    return places


@jit
def enter(index: np.ndarray, entries: np.ndarray, first: int) -> None:
    """Put the entries from `first` on into the index, which has room for them."""
    size, index_at = len(index), pointer(np.int64(index.ctypes.data), np.uint32(0))
    for place in range(first, len(entries)):
        if place + _AHEAD < len(entries):
            prefetch(index_at, _home(entries[place + _AHEAD, 0], size), 1)
        at = _home(entries[place, 0], size)
        while index[at]:
            at = (at + 1) & (size - 1)
        index[at] = place + 1


@jit
def remove(index: np.ndarray, entries: np.ndarray, bounds: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Drop the entries at rising `places`. The last ones fill the gaps, and the result says which went to each."""
    for place in places:
        _leave(index, entries, _position(index, entries[place, 0], place))
    kept = len(entries) - len(places)
    gaps = np.searchsorted(places, kept)
    sources, source, later = np.empty(gaps, np.int64), kept, gaps
    for gap in range(gaps):
        while later < len(places) and places[later] == source:
            source, later = source + 1, later + 1
        target = places[gap]
        index[_position(index, entries[source, 0], source)] = target + 1
        entries[target, 0], entries[target, 1] = entries[source, 0], entries[source, 1]
        bounds[target // BLOCK] = min(bounds[target // BLOCK], entries[target, 1])
        sources[gap] = source
        source += 1
    return sources


@jit
def _position(index: np.ndarray, key: int, place: int) -> np.int64:
    at = _home(key, len(index))
    while index[at] != place + 1:
        at = (at + 1) & (len(index) - 1)
    return at


@jit
def _leave(index: np.ndarray, entries: np.ndarray, gap: int) -> None:
    """Later items of the run move back, so that no marker is left to slow the probing down."""
    mask = len(index) - 1
    at = (gap + 1) & mask
    while index[at]:
        home = _home(entries[np.int64(index[at]) - 1, 0], len(index))
        if (at - home) & mask >= (at - gap) & mask:
            index[gap], gap = index[at], at
        at = (at + 1) & mask
    index[gap] = 0


@jit
def expired(entries: np.ndarray, bounds: np.ndarray, limit: int) -> np.ndarray:
    """The rising places of the entries whose step is `limit` or less. The bounds then hold for the others."""
    places = []
    for block in range(len(bounds)):
        if bounds[block] > limit:
            continue
        lowest = np.iinfo(np.int64).max
        for place in range(block * BLOCK, min((block + 1) * BLOCK, len(entries))):
            if entries[place, 1] <= limit:
                places.append(place)
            else:
                lowest = min(lowest, entries[place, 1])
        bounds[block] = limit + 1 if lowest == np.iinfo(np.int64).max else lowest
    return np.array(places, np.int64)


@jit
def read(
    out: np.ndarray,
    positions: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    keys: np.ndarray,
    seed: int,
    values: np.ndarray,
) -> None:
    """Write each key's row to its position in `out`, or its first value where its place is -1.

    Each 16 bits of a hash of the seed, the key and the column pick one of the 65,536 `values`. Numbers are only copied,
    so any type may stand in.
    """
    width, n = out.shape[1], len(keys)
    target = pointer(np.int64(out.ctypes.data), values[0])
    source = pointer(np.int64(rows.ctypes.data), values[0])
    for i in range(n):
        if i + 8 < n and places[i + 8] >= 0:
            prefetch(source, places[i + 8] * width, width)
        start, place = positions[i] * width, places[i]
        if 0 <= place < len(rows):
            for d in range(width):
                target[start + d] = source[place * width + d]
            continue
        state = _mix(_mix(keys[i]) + np.uint64(seed))
        for first in range(0, width - 3, 4):
            state += _GOLDEN
            bits = _mix(state)
            for d in range(4):
                target[start + first + d] = values[(bits >> np.uint64(16 * d)) & np.uint64(0xFFFF)]
        bits = _mix(state + _GOLDEN)
        for d in range(width % 4):
            target[start + width - width % 4 + d] = values[(bits >> np.uint64(16 * d)) & np.uint64(0xFFFF)]
