"""Adapter over Triton's cache key, for which each process hashes the whole compiler before it finds a kernel."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pathlib
from collections.abc import Iterator

import triton
from triton.runtime import cache

from ingot._base import locks
from ingot._torch.patching import in_this_thread

_FILE = "ingot-triton-key.txt"
_HASHED = ("_C/libtriton.*", "runtime/cache.py", "compiler/**/*.py", "backends/**/*.py", "language/**/*.py")
_hash_compiler = cache.triton_key
# Or each thread of a pool would hash it.
_lock = locks.Lock()


def _stamp() -> str:
    """Changes whenever a file that Triton hashes is written or replaced."""
    root = pathlib.Path(triton.__file__).parent
    files = [(str(path), path.stat()) for pattern in _HASHED for path in sorted(root.glob(pattern))]
    facts = [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in files]
    return hashlib.sha256(repr((triton.__version__, facts)).encode()).hexdigest()


@functools.cache
def _from_disk() -> str:
    kept = cache.get_cache_manager(_stamp())
    if (path := kept.get_file(_FILE)) and (key := pathlib.Path(path).read_text(errors="replace")):
        return key
    kept.put(key := _hash_compiler(), _FILE, binary=False)
    return key


def _key() -> str:
    with _lock:
        return _from_disk()


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """Inside, Triton has the same key, but from its disk cache."""
    with in_this_thread(cache, triton_key=_key):
        yield
