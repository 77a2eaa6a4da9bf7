"""A pipeline as an iterable of NumPy batches."""

import collections
import concurrent.futures
import functools
import itertools
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tfh5rl.loading.pipeline import BatchPipeline, BatchStack, register_dataset
from tfh5rl.loading.torch_workers import TorchWorkers
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.threads import count_cores

_TASK_BYTES = 12 << 20
_MAP_TASK_SECONDS = 0.01  # Long enough to amortise a thread switch, and short enough to spread over the threads.


class Batches:
    """A sized, re-iterable source of NumPy batches. Each pass that is read is the next epoch.

    `torch.utils.data.DataLoader(batches, batch_size=None, num_workers=n)` gives each worker its own part of each epoch.
    """

    def __init__(self, pipeline: BatchPipeline, functions: tuple[Callable[..., Any], ...] = ()):
        self._pipeline, self._functions, self._workers = pipeline, functions, TorchWorkers(pipeline)
        register_dataset(self, pipeline)

    @property
    def spec(self) -> EnvSpec:
        """The spec of the data that the batches are drawn from."""
        return self._pipeline.data.spec

    def map(self, function: Callable[..., Any]) -> Batches:
        """Return batches that have passed through `function`, in the same order.

        As in `Dataset.map`, a pair from `dynamics` is passed as two arguments. `function` runs on several of the
        loader's threads at once. tfh5rl's own transforms are tried on zeros here, so that one that does not fit raises.
        """
        if not callable(function):
            raise TypeError(f"map takes a function of a batch, got {function!r}.")
        mapped = Batches(self._pipeline, (*self._functions, function))
        if all(map(_is_own_transform, mapped._functions)):
            mapped._apply_functions(_unstack(tuple(map(_make_zeros, self._pipeline.template)))[0])
        return mapped

    def __len__(self) -> int:
        if self._pipeline.batch_count is None:
            raise TypeError("These batches have no length, since they repeat without end or their data can change.")
        return self._pipeline.batch_count

    def __iter__(self) -> Iterator[Any]:
        if pipeline := self._workers.start_pass(self):
            yield from self._iter_pass(pipeline)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # Plain pickle refuses the lambdas that people write.

        return _restore_batches, (self._pipeline, cloudpickle.dumps(self._functions), self._workers)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this, so a DataLoader recognises the batches even if PyTorch was imported after them.
        self._workers.register_class(type(self))
        return type(self)

    def _iter_pass(self, pipeline: BatchPipeline) -> Iterator[Any]:
        thread_count, owner_pid = min(count_cores(), 4), os.getpid()
        executor = concurrent.futures.ThreadPoolExecutor(thread_count, "tfh5rl-gather")
        try:
            stacks = _run_in_order(executor, pipeline.iter_tasks(_TASK_BYTES), thread_count)
            groups: Iterator[list[Any]] = map(_unstack, stacks)
            if self._functions:
                groups = _run_in_order(executor, self._make_map_tasks(groups), thread_count)
            for batch in itertools.chain.from_iterable(groups):
                yield batch
                if os.getpid() != owner_pid:
                    raise RuntimeError(
                        "This iterator was started before a fork, and its threads exist only in the parent process. "
                        "Call iter() on the batches again in the child."
                    )
        finally:
            # The garbage collector may run this while its thread holds a lock that a worker needs, so never wait.
            if os.getpid() == owner_pid:
                executor.shutdown(wait=False, cancel_futures=True)

    def _make_map_tasks(self, groups: Iterable[list[Any]]) -> Iterator[Callable[[], list[Any]]]:
        """Cut `groups` of batches into tasks, sized by how long the functions took on the last one."""
        task_size = 1

        def map_batches(batches: list[Any]) -> list[Any]:
            nonlocal task_size
            start_time, mapped = time.perf_counter(), list(map(self._apply_functions, batches))
            if self._pipeline.source is None:  # A buffer's batches must not wait long.
                task_size = max(1, int(len(batches) * _MAP_TASK_SECONDS / (time.perf_counter() - start_time)))
            return mapped

        for group in groups:
            while group:
                size = task_size
                yield functools.partial(map_batches, group[:size])
                group = group[size:]

    def _apply_functions(self, batch: Any) -> Any:
        for function in self._functions:
            batch = function(*batch) if type(batch) is tuple else function(batch)
        return batch


def _run_in_order[Result](
    executor: concurrent.futures.Executor, tasks: Iterable[Callable[[], Result]], depth: int
) -> Iterator[Result]:
    """Yield the results of `tasks` in order, while `depth` later ones run."""
    submitted = map(executor.submit, tasks)
    pending = collections.deque(itertools.islice(submitted, depth))
    while pending:
        pending.extend(itertools.islice(submitted, 1))
        yield pending.popleft().result()


def _unstack(parts: BatchStack) -> list[Any]:
    dicts = [[dict(zip(part, batch, strict=True)) for batch in zip(*part.values(), strict=True)] for part in parts]
    return dicts[0] if len(dicts) == 1 else list(zip(*dicts, strict=True))


def _make_zeros(template: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.zeros((1, 1, *values.shape[2:]), values.dtype) for name, values in template.items()}


def _is_own_transform(function: Callable[..., Any]) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__module__", "")).startswith("tfh5rl.")


def _restore_batches(pipeline: BatchPipeline, pickled_functions: bytes, workers: TorchWorkers) -> Batches:
    batches = Batches(pipeline, pickle.loads(pickled_functions))
    batches._workers = workers
    return batches
