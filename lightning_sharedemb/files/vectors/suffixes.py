"""What the name of a vector file says about its format and its packing."""

import os

from fsspec.utils import infer_compression

_TAR_SHORTHANDS = {".tgz": ".tar.gz", ".tbz": ".tar.bz2", ".tbz2": ".tar.bz2", ".txz": ".tar.xz"}
# Formats that we don't write. A program that opens such a name would not understand word2vec text.
_OTHER_FORMATS = {
    *(".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".joblib", ".npz", ".safetensor", ".msgpack"),
    *(".onnx", ".gguf", ".ggml", ".pb", ".tflite", ".keras", ".h5", ".hdf", ".hdf5", ".mat", ".nc", ".zarr", ".rds"),
    *(".kv", ".model", ".ftz", ".magnitude", ".faiss", ".ann", ".fvecs"),
    *(".parquet", ".pq", ".arrow", ".feather", ".orc", ".avro", ".lance", ".tfrecord", ".db", ".sqlite", ".sqlite3"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml"),
    *(".tar", ".tgz", ".zip", ".7z", ".rar"),
    # A compression counts only where fsspec lacks its library, or where another one follows it.
    *(".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".br", ".snappy"),
}


def format_suffix(path: str) -> str:
    """Return the suffix that names the format: ``.bin`` for ``words.bin.gz``, and ``.tar`` for ``words.tgz``."""
    name = _spelled_out(path)
    if compression(path):
        name = os.path.splitext(name)[0]
    return os.path.splitext(name)[1].lower()


def compression(path: str) -> str | None:
    """Return fsspec's name for the compression that the suffix implies."""
    return infer_compression(_spelled_out(path))


def other_format(path: str) -> str | None:
    """Return the suffix of a name that claims a format which we don't write."""
    if compression(path) == "zip":
        return ".zip"
    if format_suffix(path) in _OTHER_FORMATS:
        return format_suffix(path)
    return None


def _spelled_out(path: str) -> str:
    """Return the name of the innermost file of a URL, with ``.tgz`` and its like written in full. A cache has none."""
    name = next((part for part in path.split("::") if part.partition("://")[2]), path)
    stem, suffix = os.path.splitext(name)
    return stem + _TAR_SHORTHANDS.get(suffix.lower(), suffix)
