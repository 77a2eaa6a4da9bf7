"""`Position`: the number of batches that a run has consumed, stored in a file."""

import json
import os
from pathlib import Path
from typing import Any

from tfh5rl.errors import DataError
from tfh5rl.loading.fingerprint import compute_fingerprint
from tfh5rl.loading.pipeline import get_pipeline
from tfh5rl.sampling.epoch_samplers import EpochSampler
from tfh5rl.utils.arguments import require_int
from tfh5rl.utils.atomic import write_atomically

_FORMAT = "tfh5rl position 2"
_UNCHECKED_ENTRIES = {"tfh5rl position 1": ["arguments"], _FORMAT: []}  # What each format's fingerprint lacks.
_DIFFERENCES = {
    "episodes": "other episodes",
    "weights": "other weights",
    "indices": "other indices",
    "windows": "other windows (horizon, offsets, edge, shift, stride, n_step or history)",
    "order": "another order, as from another choice of episodes or another release of tfh5rl or NumPy",
    "rows": "other values in the data",
    "arguments": "other arguments to the builder",
}


class Position:
    """Makes a dataset continue from the batch that a file names, if the data and the arguments are the same.

    From here on, every pass over the dataset, and over whatever was mapped from it, begins at `batch`.

        position = tfh5rl.Position("run/position.json", dataset)
        for count, batch in enumerate(dataset, position.batch + 1):
            train(batch)
            position.save(count)

    Args:
        path: A JSON file. If there is none, the run is new. Each worker needs its own.
        dataset: From a builder of `tfh5rl` or `tfh5rl.numpy`, with `repeat=True` and a `seed`.

    Attributes:
        notes: What was saved with the position. It is empty for a new run.

    Raises:
        DataError: If the file was saved for other data or other arguments, or is damaged.
    """

    def __init__(self, path: str | os.PathLike[str], dataset: Any):
        pipeline = get_pipeline(dataset)
        if not isinstance(pipeline.sampler, EpochSampler):
            raise ValueError("A buffer's batches depend on timing, so a Position cannot continue them.")
        if not pipeline.options.repeat or pipeline.options.seed is None:
            raise ValueError("Only an endless, repeatable run can be continued. Build it with repeat=True and a seed.")
        self.path, self._state = Path(path).expanduser().absolute(), pipeline.state
        self._fingerprint = compute_fingerprint(pipeline, pipeline.sampler)
        self.notes: dict[str, Any] = {}
        self._state.start_batch = self.batch
        if self.path.exists():
            self._load()

    @property
    def batch(self) -> int:
        """The number of batches that the run has consumed."""
        return self._state.start_batch or 0

    def save(self, batch: int, **notes: Any) -> None:
        """Store that the run has had this many batches. After a kill, the file is the old one or the new one.

        To keep a model in step, write its checkpoint under a new name first, and put that name in `notes`.

        Args:
            batch: Counted from the run's beginning, over all its restarts.
            **notes: Anything that JSON can hold.
        """
        batch = require_int("batch", batch, minimum=0)
        text = json.dumps({"format": _FORMAT, "batch": batch, "notes": notes, "run": self._fingerprint}, indent=2)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_text(text + "\n")
        self.notes, self._state.start_batch = notes, batch

    def __repr__(self) -> str:
        return f"<Position: batch {self.batch:,}, in {str(self.path)!r}>"

    def _load(self) -> None:
        try:
            saved = json.loads(self.path.read_bytes())
            unchecked, fingerprint = _UNCHECKED_ENTRIES[saved["format"]], dict(saved["run"])
            notes, batch = dict(saved["notes"]), require_int("batch", saved["batch"], 0)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            problem = f"The file is not a position that this release can read ({error!r})."
            raise DataError(f"{problem} Check the path, or delete the file to begin again.", str(self.path)) from error
        for name, value in self._fingerprint.items():
            if name not in unchecked and fingerprint.get(name) != value:
                difference = _DIFFERENCES.get(name) or f"{name}={fingerprint.get(name)!r}, where this one has {value!r}"
                problem = f"The position belongs to a run with {difference}, so the batches would not be the same."
                raise DataError(f"{problem} Build the dataset as before, or begin at another path.", str(self.path))
        self.notes, self._state.start_batch = notes, batch
