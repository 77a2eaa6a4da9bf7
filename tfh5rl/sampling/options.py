"""The options that every builder takes."""

import dataclasses
from typing import Any, TypedDict

from tfh5rl.errors import format_suggestion
from tfh5rl.utils.arguments import require_int


class Options(TypedDict, total=False):
    """The options of every builder. For `episodes`, they count episodes instead of windows.

    Attributes:
        batch_size: 32 by default. `-1` gives the whole epoch as one batch.
        shuffle: True by default. Each pass that is read is the next epoch, in a new order.
        seed: Makes the order repeatable.
        drop_remainder: Leave out an epoch's last batch if it is short.
        repeat: Chain epochs without end, in full batches.
        weights: One per episode, or one per step. Windows are drawn with replacement, by their first step's weight.
        indices: The windows of an epoch, in this order, by their index under `shuffle=False`.
        worker: `(index, count)` or a `tf.distribute.InputContext`, for one worker's part.
        start: Begin every pass at this batch of the run. It needs `repeat=True` and a `seed`.
    """

    batch_size: int
    shuffle: bool
    seed: int | None
    drop_remainder: bool
    repeat: bool
    weights: Any
    indices: Any
    worker: Any
    start: int | None


@dataclasses.dataclass
class ResolvedOptions:
    """`Options` after validation, with their defaults. `worker` is `(index, count)` or `None`."""

    batch_size: int = 32
    shuffle: bool = True
    seed: int | None = None
    drop_remainder: bool = False
    repeat: bool = False
    weights: Any = None
    indices: Any = None
    worker: Any = None
    start: int | None = None

    @classmethod
    def from_options(cls, options: Options) -> ResolvedOptions:
        """Validate `options`, and fill in the defaults."""
        for name in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"There is no option {name!r}. {format_suggestion(name, Options.__annotations__)}")
        return cls(**options)

    def __post_init__(self) -> None:
        if self.batch_size != -1:
            self.batch_size = require_int("batch_size", self.batch_size)
        if self.seed is not None:
            self.seed = require_int("seed", self.seed, minimum=0)
        if self.weights is not None and self.indices is not None:
            raise ValueError("indices lists the windows and weights draws them. Pass one or the other.")
        if self.start is not None:
            self.start = require_int("start", self.start, minimum=0)
            if not self.repeat or self.seed is None:
                raise ValueError("start continues an endless, repeatable run, so it needs repeat=True and a seed.")
        if hasattr(self.worker, "input_pipeline_id"):
            self.worker = self.worker.input_pipeline_id, self.worker.num_input_pipelines
        if self.worker is not None:
            if not isinstance(self.worker, tuple | list) or len(self.worker) != 2:
                raise TypeError(f"worker must be (index, count) or a tf.distribute.InputContext, got {self.worker!r}.")
            count = require_int("The worker count", self.worker[1])
            self.worker = require_int("The worker index", self.worker[0], minimum=0, maximum=count - 1), count
