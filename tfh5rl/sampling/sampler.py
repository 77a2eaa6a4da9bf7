"""The interface of samplers, and their state."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from tfh5rl.sampling.indices import WindowIndices

type Seed = tuple[int, ...]


@dataclasses.dataclass
class SamplerState:
    """Everything that determines the order of a pass, apart from the data and the builder's arguments.

    Attributes:
        seed: The user's seed, or else a random one.
        worker_index: The index of this worker.
        epoch: The epoch with which the pass begins.
        start_batch: If given, the pass begins at this batch of an endless run instead.
    """

    seed: int
    worker_index: int = 0
    epoch: int = 0
    start_batch: int | None = None


class Sampler(ABC):
    """Chooses the windows of each batch. It reads no rows.

    Attributes:
        window_count: The number of windows in an epoch, or `None` if the data can change.
    """

    window_count: int | None = None

    @abstractmethod
    def iter_windows(self, state: SamplerState, batch_size: int, batch_count: int) -> Iterator[WindowIndices]:
        """Yield the windows of one pass, as groups of 1 to `batch_count` whole batches.

        A short last batch is a group of its own. The order must not depend on `batch_count`, which differs between
        NumPy and tf.data.
        """


def group_batches(
    sections: Iterator[WindowIndices],
    batch_size: int,
    batch_count: int,
    drop_invalid: Callable[[WindowIndices], WindowIndices] = lambda windows: windows,
) -> Iterator[WindowIndices]:
    """Regroup `sections` of any size as `Sampler.iter_windows` requires, applying `drop_invalid` before each yield."""
    pending, group_size = next(sections), batch_size * batch_count
    while True:
        parts = [drop_invalid(pending)]
        window_count = len(parts[0])
        while window_count < group_size and (section := next(sections, None)) is not None:
            parts.append(drop_invalid(section))
            window_count += len(parts[-1])
        pending = parts[0] if len(parts) == 1 else WindowIndices.concatenate(parts)
        if not (size := min(group_size, len(pending) - len(pending) % batch_size) or len(pending)):
            return
        yield pending[:size]
        pending = pending[size:]
