"""Threads that end with the call that started them, and locks that survive a fork or a pickle."""

import _thread
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tfh5rl.utils.process import register_fork_hook

_INTERRUPT = -1  # The key of an interrupt among the errors of jobs. As the lowest, it takes precedence.

_thread_state = threading.local()
_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def count_cores() -> int:
    """Return the number of cores to use. Above 16, threads mostly wait for the GIL."""
    return min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def run_parallel[Job](function: Callable[[Job], object], jobs: Sequence[Job], thread_count: int | None = None) -> None:
    """Call `function` on each of `jobs`, on up to `thread_count` threads including this one.

    Raise the error of the earliest job that fails.
    """
    thread_count = min(thread_count or count_cores(), len(jobs))
    if thread_count <= getattr(_thread_state, "threads", 1):  # An outer call may already keep that many busy.
        for job in jobs:
            function(job)
        return
    indices = iter(range(len(jobs)))
    errors: dict[int, BaseException] = {}

    def run_jobs() -> None:
        outer_count = getattr(_thread_state, "threads", 1)
        try:
            _thread_state.threads = thread_count
            while not errors and (index := next(indices, None)) is not None:
                try:
                    function(jobs[index])
                except BaseException as error:
                    errors[index if isinstance(error, Exception) else _INTERRUPT] = error
        finally:
            _thread_state.threads = outer_count

    _run_threads([run_jobs] * (thread_count - 1), errors, run_jobs)


def _run_threads(
    targets: list[Callable[[], None]], errors: dict[int, BaseException], local_target: Callable[[], None]
) -> None:
    """Run each target on a thread, join them all even after Ctrl-C, and raise the error with the lowest key."""
    handles: list[Any] = []
    try:
        # One C call starts the threads and keeps their handles. Ctrl-C inside `Thread.start` would lose a thread.
        handles.extend(map(_thread.start_joinable_thread, targets))
        local_target()
    except BaseException as error:
        errors[_INTERRUPT] = error
    while handles:
        try:
            while handles:
                handles[-1].join()
                del handles[-1]
        except BaseException as error:
            errors[_INTERRUPT] = error
    if errors:
        raise errors[min(errors)]


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that Ctrl-C cannot leave held, and that is free in a forked child and in an unpickled copy.

    CPython runs signal handlers on entry to a Python function and after a call to a C function. So `__exit__` has to be
    the inherited C method, and `__enter__` has to be Python.
    """

    _at_fork_reinit: Callable[[], None]
    _recursion_count: Callable[[], int]

    def __init__(self) -> None:
        _locks.add(self)

    def __enter__(self) -> None:  # type: ignore[override]
        depth = self._recursion_count()
        try:
            self.acquire()
        except BaseException:
            if self._recursion_count() > depth:
                self.release()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


def _free_all_locks() -> None:
    for lock in list(_locks):
        lock._at_fork_reinit()


register_fork_hook(_free_all_locks)
