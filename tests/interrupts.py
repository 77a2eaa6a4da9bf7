"""Deterministic Ctrl-C."""

import contextlib
import gc
import itertools
import sys
import threading


class interrupt_at_event:
    """Raises `KeyboardInterrupt` at the block's `index`-th function entry or return from C, where signal handlers run.

    Returns a list that is empty if the block ended first. The interrupt has to reach the end of the block.
    """

    def __init__(self, index):
        self._index, self._counter, self._interrupts = index, itertools.count(), []

    def _count_event(self, frame, event, _):
        is_checked = event in ("call", "c_return") and frame.f_code.co_filename != __file__
        if is_checked and next(self._counter) >= self._index and not _ignores_errors(frame):
            self._interrupts.append(KeyboardInterrupt())
            raise self._interrupts[0]

    def __enter__(self):
        gc.disable()
        sys.setprofile(self._count_event)
        return self._interrupts

    def __exit__(self, _, error, __):
        sys.setprofile(None)
        gc.enable()
        assert error is not None or not self._interrupts
        return error in self._interrupts


def _ignores_errors(frame):
    """Return whether Python would discard an exception from `frame`, as in a finalizer or a closing generator."""
    code = frame.f_code
    is_finalizer = code.co_name == "__del__" or "close" in code.co_varnames  # As in `__del__ = close`.
    return is_finalizer or code.co_name in ("_remove", "remove", "<genexpr>")


def is_lock_free(lock):
    """Return whether another thread can acquire `lock`."""
    results = []

    def acquire_lock():
        with contextlib.suppress(RuntimeError):
            results.append(lock.acquire(timeout=20))
            lock.release()

    thread = threading.Thread(target=acquire_lock)
    thread.start()
    thread.join()
    return results == [True]
