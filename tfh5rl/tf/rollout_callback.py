"""`RolloutCallback`: evaluating and recording a model in an env during training."""

import contextlib
import os
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfh5rl.evaluation.env_policy import EnvPolicy, Transform, is_scaler, scale_by_name
from tfh5rl.evaluation.evaluator import EpisodeMetrics, InputsFunction, PolicyEvaluator
from tfh5rl.evaluation.observations import Batch
from tfh5rl.evaluation.renaming_writer import RenamingWriter, find_stored_names
from tfh5rl.evaluation.video_writer import VideoWriter
from tfh5rl.recording.wrapper import Destination, StepWriter, make_env_recorder
from tfh5rl.spec import EnvSpec
from tfh5rl.tf.policy import Policy
from tfh5rl.tf.runtime_workarounds import move_callbacks_first
from tfh5rl.utils.arguments import require_int


class RolloutCallback(keras.callbacks.Callback):
    """Runs episodes in an env after an epoch, records them, and logs their metrics.

    The logs gain the means `rollout/return`, `rollout/length` and, if the env's infos have `is_success` or `success`,
    `rollout/success`. Every other callback sees them, wherever it is in the list. A model that does not match the env
    raises an error before the first epoch.

    `policy`, `preprocess` and `postprocess` work on one value for an env, and on a batch for a vector env.

    Args:
        env: A Gymnasium env or vector env. The caller closes it.
        path: An output directory, a `Recorder` or a `ReplayBuffer`, or `None` to record nothing. An episode's
            `attrs` have its `epoch`, counted from 0 as in `History`, and its `seed`.
        policy: A `Policy`, a Keras model, or a function from observation to action. The default is the model being
            trained. A `reset` method is called before every episode. A `Box` action of a model is clipped.
        episodes: The number of episodes in each evaluation.
        every: Evaluate after each `every`-th epoch, and after the first. In between, the logs repeat the last metrics.
        preprocess: A function applied to each observation first, such as `normalize` of a spec or of statistics.
        history: The number of observations to stack, the newest last, as `transitions` does.
        postprocess: A function applied to a model's outputs before an action is selected, such as `denormalize`.
        seed: Episode i is reset with `seed + i` in every epoch, which makes epochs comparable. `None` draws new seeds.
        spec: The spec of the training data. Episodes are recorded under its stored key names, so that they open
            together with that data, and a bare model's observations are converted to it.
        inputs: Values that are constant in an episode, such as `{"task": "lift"}`, or a function that returns them for
            the first `(observation, info)` of one episode. Text is also stored in the episode's `attrs`.
        action_index: The time step of a bare model's output to execute, as in `Policy`.
        max_steps: The step count that truncates an episode. The default is 10,000, or the env's limit if higher.
        video: A `.gif`, `.webp` or `.png` path for an animation of the first episode's first 500 steps. `{epoch}` in
            it is counted from 1, as in `ModelCheckpoint`. The env needs `render_mode="rgb_array"`.
    """

    def __init__(
        self,
        env: Any,
        path: Destination | None,
        policy: Transform | keras.Model | None = None,
        episodes: int = 5,
        every: int = 1,
        preprocess: Transform | None = None,
        history: int | None = None,
        *,
        postprocess: Transform | None = None,
        seed: int | None = 0,
        spec: EnvSpec | None = None,
        inputs: Mapping[str, Any] | InputsFunction | None = None,
        action_index: int | None = None,
        max_steps: int | None = None,
        video: str | os.PathLike[str] | None = None,
    ):
        super().__init__()
        for name, function in {"policy": policy, "preprocess": preprocess, "postprocess": postprocess}.items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable, but is {function!r}.")
        if isinstance(policy, Policy) and (preprocess or postprocess or history):
            raise ValueError(
                "A Policy has its own preprocess, stats and history. Pass them to Policy, not the callback."
            )
        if action_index is not None and not isinstance(policy, keras.Model | None):
            raise ValueError("action_index applies only to a Keras model. Pass it to Policy.")
        if not isinstance(spec, EnvSpec | None):
            raise TypeError(f"spec must be a tfh5rl.EnvSpec, but is {spec!r}.")
        if not (callable(inputs) or isinstance(inputs, Mapping | None)):
            raise TypeError(f"inputs must be a dict or a function of (observation, info), but is {inputs!r}.")
        if postprocess and not isinstance(policy, keras.Model | None):
            raise ValueError("postprocess applies only to a Keras model. Postprocess inside your policy function.")
        if not isinstance(path, str | os.PathLike | StepWriter | None):
            raise TypeError(f"path must be a directory, a Recorder, a ReplayBuffer or None, but is {path!r}.")
        get_inputs = inputs if callable(inputs) else lambda *_: inputs or {}
        self._evaluator = PolicyEvaluator(env, episodes, seed, max_steps, get_inputs)
        self._path, self._policy, self._spec, self._action_index = path, policy, spec, action_index
        rename = policy.rename if isinstance(policy, Policy) else {}
        self._stored_names = None if spec is None or path is None else find_stored_names(env, spec, rename)
        self._every, self._preprocess, self._postprocess = require_int("every", every), preprocess, postprocess
        self._history = None if history is None else require_int("history", history)
        self._video_writer = None if video is None else VideoWriter(env, os.fspath(video))
        self._metrics: dict[str, float] = {}

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        move_callbacks_first(RolloutCallback)  # So that the other callbacks see the rollout metrics.

    def on_train_begin(self, logs: Any = None) -> None:
        evaluator, policy = self._evaluator, self.model if self._policy is None else self._policy
        if isinstance(policy, keras.Model):
            policy = _PostprocessedPolicy(policy, self._spec, history=self._history, action_index=self._action_index)
            policy.postprocess = self._postprocess
        self._env_policy = EnvPolicy(policy, evaluator.env, self._preprocess, self._history)
        self._metrics = {}
        # One trial step raises now the errors that would otherwise occur after the first epoch.
        try:
            evaluator.try_step(self._env_policy)
        except Exception as error:
            error.add_note("RolloutCallback was trying one step in its env, before the first epoch.")
            raise
        if self._video_writer:
            self._video_writer.render_frame()
        with self._open_sink() as sink:
            if sink is not None:
                sink.use_env(evaluator.env)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # `CSVLogger` takes its columns from the first epoch, and `ModelCheckpoint` never improves on an initial NaN.
        if not self._metrics or (epoch + 1) % self._every == 0:
            self._metrics = _average_metrics(self._run_episodes(epoch), "rollout/success" in self._metrics)
        if logs is not None:
            logs.update(self._metrics)

    def _run_episodes(self, epoch: int) -> list[EpisodeMetrics]:
        video = self._video_writer.record(epoch + 1) if self._video_writer else contextlib.nullcontext()
        with video as capture_frame, self._open_sink() as sink:
            return self._evaluator.run_episodes(self._env_policy, sink, {"epoch": epoch}, capture_frame)

    @contextlib.contextmanager
    def _open_sink(self) -> Iterator[Any]:
        """Open the sink for one evaluation, since `fit` calls no callback after an exception."""
        sink: Any = self._path
        with contextlib.ExitStack() as stack:
            if isinstance(sink, str | os.PathLike):
                sink = stack.enter_context(make_env_recorder(self._evaluator.env, sink, self._stored_names))
            yield RenamingWriter(sink, self._stored_names) if self._stored_names else sink


class _PostprocessedPolicy(Policy):
    """A `Policy` that passes the model's outputs through the callback's `postprocess`."""

    postprocess: Transform | None = None

    def _check_outputs(self) -> None:
        """Leave the check to the trial step, since `postprocess` may change the shapes."""

    def _predict(self, batch: Batch) -> Batch:
        if self.postprocess is None:
            return super()._predict(batch)
        if is_scaler(self.postprocess):
            return scale_by_name(self.postprocess, super()._predict(batch), is_action=True)
        index = slice(None) if self._env_count else 0
        outputs = self.postprocess(tf.nest.map_structure(lambda values: values[index], self._adapter.predict(batch)))
        outputs = tf.nest.map_structure(lambda values: np.asarray(values)[index if self._env_count else None], outputs)
        return self._adapter.name_outputs(outputs, list(self._fields))


def _average_metrics(episodes: list[EpisodeMetrics], had_success: bool) -> dict[str, float]:
    metrics = {
        "rollout/return": statistics.fmean(episode.total_reward for episode in episodes),
        "rollout/length": statistics.fmean(episode.length for episode in episodes),
    }
    if had_success or any(episode.success is not None for episode in episodes):
        metrics["rollout/success"] = statistics.fmean(bool(episode.success) for episode in episodes)
    return metrics
