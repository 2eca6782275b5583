"""A lock that a forked child never waits for in vain."""

import os
import threading
import weakref

from ingot.errors import Error


class Lock:
    """Reentrant. One that another thread holds at a fork is never released in the child, and what it guards may be half
    changed there, so taking it is an error."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._orphaned = False
        _every.add(self)

    def __enter__(self) -> None:
        if self._orphaned:
            raise Error(
                "this process was forked while another thread was compiling with Ingot; "
                "fork when none is, or start the process with multiprocessing's 'spawn' or 'forkserver'"
            )
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_every: weakref.WeakSet[Lock] = weakref.WeakSet()


def _find_orphans() -> None:
    for lock in _every:
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock._orphaned = True


os.register_at_fork(after_in_child=_find_orphans)
