"""Letting a PyTorch `DataLoader` take `Batches` as they are, without importing PyTorch."""

import sys
from typing import Any

from tfh5rl.loading.builders import build_part_pipeline
from tfh5rl.loading.pipeline import BatchPipeline

_MAX_WORKER_COUNT = 1024


class TorchWorkers:
    """Gives each worker process of a `DataLoader` its own part of `pipeline`, and counts its epochs."""

    def __init__(self, pipeline: BatchPipeline):
        self._pipeline = pipeline
        self._part: BatchPipeline | None = None
        self._epoch_counts: Any = None

    def register_class(self, batches_class: type) -> None:
        """If PyTorch is loaded, declare `batches_class` an `IterableDataset`. Call this before workers start."""
        if torch_data := sys.modules.get("torch.utils.data"):
            torch_data.IterableDataset.register(batches_class)
            if self._epoch_counts is None:  # Shared, since workers are usually created anew for each epoch.
                self._epoch_counts = sys.modules["torch"].zeros(_MAX_WORKER_COUNT, dtype=int, device="cpu")
                self._epoch_counts.share_memory_()

    def start_pass(self, batches: object) -> BatchPipeline | None:
        """Return this process's pipeline, set to its next epoch, or `None` if there are too few batches for it.

        If `batches` is only a member of the worker's dataset, that dataset is responsible for dividing the work.
        """
        torch_data, state = sys.modules.get("torch.utils.data"), self._pipeline.state
        if not (worker := torch_data and torch_data.get_worker_info()) or worker.dataset is not batches:
            return self._pipeline
        # A DataLoader takes batches from its workers in turn, so a resumed run begins with a later part.
        start_batch, part_index = divmod((state.start_batch or 0) + worker.id, worker.num_workers)
        self._part = self._part or build_part_pipeline(self._pipeline, part_index, worker.num_workers)
        if self._part:
            self._part.state.start_batch = None if state.start_batch is None else start_batch
            self._part.state.epoch = state.epoch + int(self._epoch_counts[worker.id])
            self._epoch_counts[worker.id] += 1
        return self._part
