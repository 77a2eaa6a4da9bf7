"""Process-wide hooks: exit, fork, signals and garbage collection. No other module registers any."""

import atexit
import contextlib
import enum
import functools
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator


class ExitStage(enum.IntEnum):
    """The order of exit hooks. Each stage may still use what the later ones release."""

    PREFETCH_THREADS = enum.auto()
    WRITERS = enum.auto()
    FILE_HANDLES = enum.auto()


_exit_hooks: dict[ExitStage, Callable[[], None]] = {}


def register_exit_hook(stage: ExitStage, hook: Callable[[], None]) -> None:
    """Call `hook` at exit, in the order of `stage`, and before the hooks of every library imported so far."""
    _exit_hooks[stage] = hook
    atexit.unregister(_run_exit_hooks)
    atexit.register(_run_exit_hooks)


def register_fork_hook(reset_in_child: Callable[[], object]) -> None:
    """Call `reset_in_child` in each forked child."""
    os.register_at_fork(after_in_child=reset_in_child)


def register_fork_guard(acquire: Callable[[], object], release: Callable[[], object]) -> None:
    """Call `acquire` before each fork, and `release` after it in the parent."""
    os.register_at_fork(before=acquire, after_in_parent=release)


@contextlib.contextmanager
def defer_signals() -> Iterator[Callable[[], None]]:
    """Run signal handlers after the block, or when the yielded function is called.

    In an HDF5 callback, their exceptions would be lost or become `SystemError`. A worker thread, where no handler runs,
    would deadlock when the caller holds h5py's global lock, as a callback of `visititems` does.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = sorted(signal.valid_signals()) if is_main_thread else []
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    with contextlib.ExitStack() as deferred_calls, contextlib.ExitStack() as restorations:

        def defer_handler(handler: Callable[..., object], *arguments: object) -> None:
            deferred_calls.callback(handler, *arguments)

        for number, handler in handlers.items():
            restorations.callback(signal.signal, number, handler)
            signal.signal(number, functools.partial(defer_handler, handler))
        yield deferred_calls.close


@contextlib.contextmanager
def pause_garbage_collection(lock: contextlib.AbstractContextManager[object]) -> Iterator[None]:
    """Disable the cyclic collector for a block, and re-enable it only while no other thread holds `lock`."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            try:
                with lock:  # Its holder may be relying on this pause.
                    gc.enable()
            except BaseException:  # Interrupted while waiting.
                gc.enable()
                raise


def _run_exit_hooks() -> None:
    with contextlib.ExitStack() as stack:  # A hook that raises does not stop the others.
        for stage in sorted(_exit_hooks, reverse=True):
            stack.callback(_exit_hooks[stage])
