"""The events between the calls to a sink: timed stores, garbage collection, forks and interpreter exit."""

import _thread
import contextlib
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from tfh5rl.native.files import may_wait_for_h5py
from tfh5rl.utils.process import ExitStage, register_exit_hook, register_fork_hook

# A step is stored within the timeout and two polls. A lane gets at most one additional segment per timeout.
_STORE_TIMEOUT_SECONDS, _POLL_SECONDS = 0.6, 0.1
_CLOSE_TIMEOUT_SECONDS = 1


class _Queue(Protocol):
    is_closed: bool
    is_released: bool
    has_timer: bool
    open_episodes: dict[int, Any]
    ended_episodes: list[Any]

    def reset_after_fork(self) -> None: ...
    def store_overdue(self, episodes: list[Any]) -> None: ...


# A reference to the sink of each queue. The objects of a reference cycle are finalized in any order, so the strong
# reference to the queue keeps a sink's files from being closed before the sink.
_sinks: dict[_Queue, Callable[[], Any]] = {}


def register_sink(sink: object, queue: _Queue) -> None:
    """Close `sink` at exit, and reset its `queue` in a forked child."""
    _sinks[queue] = weakref.ref(sink)


def start_timer(queue: _Queue) -> None:
    """Start the thread that stores the overdue steps of `queue`, until its sink is closed or finalized."""
    if not sys.is_finalizing():
        _thread.start_new_thread(_run_timer, (queue,))  # Ctrl-C inside `Thread.start` can leave a lock held.
        queue.has_timer = True


def finalize_sink(sink: Any, queue: _Queue) -> None:
    """Close the unreachable `sink` on another thread, since the collector's may be inside h5py or hold any lock.

    The bounded wait makes the files complete on return, unless closing needs a lock that this thread holds.
    """
    if sys.is_finalizing():
        return
    if queue.is_released or queue not in _sinks:
        _sinks.pop(queue, None)
        return

    def close_sink() -> None:
        try:
            sink.close()
        finally:
            del _sinks[queue]
            completion.release()

    _sinks[queue], completion = lambda: sink, _thread.allocate_lock()  # The exit hook can then complete the close.
    completion.acquire()
    _thread.start_new_thread(close_sink, ())
    completion.acquire(timeout=_CLOSE_TIMEOUT_SECONDS)


def _run_timer(queue: _Queue) -> None:
    may_wait_for_h5py.set(False)  # The owner of h5py's lock may be about to wait for the sink's lock.
    while queue in _sinks and not queue.is_closed:
        time.sleep(_POLL_SECONDS)
        now, overdue = time.monotonic(), []
        for episode in [*queue.ended_episodes, *queue.open_episodes.values()]:
            if episode.steps:
                since = episode.waiting_since = episode.waiting_since or now
                if now - since >= _STORE_TIMEOUT_SECONDS:
                    overdue.append(episode)
        if overdue:
            with contextlib.suppress(Exception):  # The steps stay in memory, and the next call raises the error.
                queue.store_overdue(overdue)


def _close_sinks() -> None:
    sinks = [sink for get_sink in list(_sinks.values()) if (sink := get_sink()) is not None]
    with contextlib.ExitStack() as stack:
        for sink in sinks:
            stack.callback(sink.close)


def _reset_queues() -> None:
    for queue in list(_sinks):
        queue.reset_after_fork()


register_exit_hook(ExitStage.WRITERS, _close_sinks)
register_fork_hook(_reset_queues)
