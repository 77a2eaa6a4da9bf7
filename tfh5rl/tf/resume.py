"""`Resume`: a Keras callback that resumes a killed `fit` with the same sequence of batches."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras

from tfh5rl.errors import DataError
from tfh5rl.loading.position import Position
from tfh5rl.tf.fit_introspection import find_fit_context
from tfh5rl.tf.training_state import TrainingState
from tfh5rl.utils.atomic import sync_path

_BACKUP_PATTERN = re.compile(r"backup-[0-9]+-\w{8}")
_KERAS_FILE_NAMES = ("latest.weights.h5", "training_metadata.json")
_STATE_FILE_NAME = "training_state.npz"


class Resume(keras.callbacks.Callback):
    """Saves the state of `fit` after each epoch, and restores it before the first.

    The state is the weights, the optimizer, the dataset's position, the seeds of layers and augmentations, and the
    progress of `ModelCheckpoint`, `EarlyStopping` and `ReduceLROnPlateau`, in any order of the callbacks.
    Run the same program again after a kill at any moment, and it resumes from the last finished epoch.

        dataset = tfh5rl.dynamics(data, 8, repeat=True, seed=0)
        resume = tfh5rl.Resume("run", dataset)
        model.fit(tfh5rl.for_fit(dataset), epochs=50, steps_per_epoch=1000, shuffle=False, callbacks=[resume])

    Args:
        folder: The directory for the position and the last backup. Both remain after `fit`, so more epochs can follow.
        dataset: A builder's unmodified dataset, with `repeat=True` and a `seed`. Each batch must be one step of `fit`.

    Attributes:
        position: The dataset's `Position`.

    Raises:
        DataError: If `folder` belongs to a run on other data or with other arguments, or its backup is incomplete.
    """

    def __init__(self, folder: str | os.PathLike[str], dataset: Any):
        super().__init__()
        self.position = Position(Path(folder, "position.json"), dataset)
        self._directory, self._epoch_step_count = self.position.path.parent, 0
        # Other callbacks reset their state in `on_train_begin` and update it in `on_epoch_end`, so this one runs last.
        self._final_callback = keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: self._restore_training_state(),
            on_epoch_end=lambda epoch, logs: self._save_backup(epoch),
        )
        self._has_callback_list = False

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.model.built:
            raise ValueError("Resume needs a built model. Give it an Input, or call it on a batch before fit.")
        if self.position.path.exists():
            self._make_backup_callback(self._find_backup()).on_train_begin()
        context = find_fit_context(self.model)
        self._training_state = TrainingState(self.model, context)
        self._has_callback_list = context.callback_list is not None
        if context.callback_list is None:
            self._restore_training_state()
        elif self._final_callback not in context.callback_list.callbacks:
            context.callback_list.callbacks.append(self._final_callback)  # The running loop reaches it too.

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Prefetching puts the dataset ahead of training. An execution runs all its steps, even past an epoch's end.
        self._epoch_step_count = batch + self.model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._has_callback_list:
            self._save_backup(epoch)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None  # Keras keeps it, so a later `fit` without `Resume` would skip epochs.

    def _find_backup(self) -> Path:
        name = str(self.position.notes.get("backup"))
        backup = self._directory / name
        if not _BACKUP_PATTERN.fullmatch(name) or not all((backup / file).is_file() for file in _KERAS_FILE_NAMES):
            problem = "The weights that go with this position are missing."
            raise DataError(f"{problem} Restore them, or use another directory.", str(self.position.path))
        return backup

    def _restore_training_state(self) -> None:
        if self.position.path.exists():
            if self.position.notes.get("has_training_state"):  # Backups of release 0.1.0 have none.
                self._training_state.restore(self._find_backup() / _STATE_FILE_NAME)
            if self._training_state.has_stopped_early:
                self.model._initial_epoch = sys.maxsize  # `fit` reads `stop_training` only after it has trained.
            self._training_state.copy_unscored_checkpoints()
        self._training_state.seek_augmentations(self.position.batch)

    def _save_backup(self, epoch: int) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        backup = Path(tempfile.mkdtemp(prefix=f"backup-{epoch + 1}-", dir=self._directory))
        self._make_backup_callback(backup).on_epoch_end(epoch)
        self._training_state.save(backup / _STATE_FILE_NAME)
        for path in [*backup.iterdir(), backup]:
            sync_path(str(path))
        self.position.save(self.position.batch + self._epoch_step_count, backup=backup.name, has_training_state=True)
        for entry in self._directory.iterdir():
            if entry != backup and _BACKUP_PATTERN.fullmatch(entry.name):
                shutil.rmtree(entry)

    def _make_backup_callback(self, directory: Path) -> keras.callbacks.BackupAndRestore:
        """Return Keras's callback for `directory`. It overwrites non-atomically, so each backup has a new directory."""
        backup = keras.callbacks.BackupAndRestore(str(directory))
        backup.set_model(self.model)
        return backup
