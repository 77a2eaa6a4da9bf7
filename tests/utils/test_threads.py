import itertools
import pickle
import threading
import time

import pytest

from tests.factories import run_python
from tests.interrupts import interrupt_at_event, is_lock_free
from tfh5rl.utils.threads import Lock, run_parallel


def test_interrupted_run_parallel_joins_threads_and_stays_parallel():
    def run_job(job):
        running.add(job)
        time.sleep(0.002)
        running.discard(job)

    caller = threading.get_ident()
    for index in itertools.count():
        running = set()
        with interrupt_at_event(index) as interrupts:
            run_parallel(lambda job: threading.get_ident() == caller or run_job(job), range(4), 3)
            run_parallel(
                lambda job: time.sleep(0.001) if threading.get_ident() == caller else run_job(job), range(6), 3
            )
        assert not running
        barrier = threading.Barrier(3, timeout=20)
        run_parallel(lambda _, barrier=barrier: barrier.wait(), range(3), 3)
        if not interrupts:
            break
    assert index > 10


def test_interrupt_takes_precedence_over_earlier_error():
    barrier = threading.Barrier(2, timeout=20)

    def raise_error(error):
        barrier.wait()
        raise error

    with pytest.raises(KeyboardInterrupt):
        run_parallel(raise_error, [ValueError, KeyboardInterrupt], 2)


def test_unpickled_lock_is_free():
    with (lock := Lock()):
        assert is_lock_free(pickle.loads(pickle.dumps(lock)))


def test_lock_is_free_after_timed_interrupts_and_fork():
    code = """
        import os, random, signal, threading
        from tfh5rl.utils.threads import Lock

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        lock, rng = Lock(), random.Random(0)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-4))
                while True:
                    with lock, lock:
                        pass
            except KeyboardInterrupt:
                pass
        acquired = threading.Event()
        threading.Thread(target=lambda: (lock.acquire(), acquired.set(), threading.Event().wait()), daemon=True).start()
        assert acquired.wait(20)
        if not os.fork():
            os._exit(not lock.acquire(blocking=False))
        assert os.wait()[1] == 0
    """
    run_python(code)
