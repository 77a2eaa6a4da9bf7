"""The four builders, which `tfh5rl` and `tfh5rl.numpy` share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np

from tfh5rl.loading.memory_plan import MemoryPlan, plan_memory
from tfh5rl.loading.pipeline import BatchPipeline
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.sampling import spec_builders
from tfh5rl.sampling.epoch_samplers import EpochWindows
from tfh5rl.sampling.mutable_source import MutableSource
from tfh5rl.sampling.options import Options, ResolvedOptions
from tfh5rl.sampling.replay_samplers import ReplaySampler, SnapshotSampler
from tfh5rl.sampling.selection import choose_sampler, find_anchors, select_part, select_windows
from tfh5rl.sampling.spec_builders import Edge
from tfh5rl.sampling.window_spec import WindowSpec
from tfh5rl.utils.names import KeyNames


def wrap_builder[**Arguments, Dataset](
    builder: Callable[Arguments, BatchPipeline], make_dataset: Callable[[BatchPipeline], Dataset]
) -> Callable[Arguments, Dataset]:
    """Return a function with the signature of `builder` that passes its pipeline through `make_dataset`."""

    @functools.wraps(builder, assigned=("__name__", "__qualname__", "__doc__"))
    def build(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Dataset:
        return make_dataset(builder(*args, **kwargs))

    return build


def windows(
    data: Rollouts | MutableSource,
    horizon: int,
    keys: KeyNames = None,
    offsets: Mapping[str, Any] | None = None,
    edge: Edge = "pad",
    shift: int = 1,
    stride: int = 1,
    **options: Unpack[Options],
) -> BatchPipeline:
    """Build batches of windows: `{key: [B, H, ...], "done": [B, H], "terminated": [B, H], "mask": [B, H]}`.

        episode of 3 steps    a b c       window from b, horizon 4    b c c c     (a padded reward is 0)
                                                            done      0 1 1 1     from the last step on
                                                            mask      1 1 0 0     true for a real step

    Args:
        data: The rollouts, or a `ReplayBuffer`.
        horizon: The rows of a window, H.
        keys: The default is the observations, the actions and the reward. Other keys are not read.
        offsets: Gives a key its own rows, as `{"obs/image": [-1, 0]}` does, and adds `"mask/obs/image"`. A bare
            integer drops the time axis.
        edge: `"pad"` starts a window at every step. `"drop"` keeps only those that need no padding.
        shift: The steps between the starts of two windows.
        stride: The steps between two rows of a window.
        **options: See `Options`.
    """
    spec = spec_builders.make_windows_spec(_get_example(data), horizon, keys, offsets, edge, shift, stride)
    return _build_pipeline(data, spec, options)


def dynamics(
    data: Rollouts | MutableSource,
    horizon: int,
    observations: KeyNames = None,
    actions: KeyNames = None,
    outputs: KeyNames = None,
    edge: Edge = "pad",
    **options: Unpack[Options],
) -> BatchPipeline:
    """Build batches of `(inputs, outputs)` for a model that predicts what a sequence of actions leads to.

    The inputs are `{observation: [B, ...], action: [B, H, ...]}`, at step t and steps t to t+H-1. The outputs are
    `{output: [B, H, ...]}`, with `"done"`, `"terminated"`, `"mask"`, and `"mask/" + name` for each observation.
    Output observations run from t+1 to t+H, and other outputs, such as the reward, from t to t+H-1.

    Args:
        data: The rollouts, or a `ReplayBuffer`.
        horizon: The steps to predict, H.
        observations: The default is the spec's.
        actions: The default is the spec's.
        outputs: The default is the spec's output observations, or else `observations`.
        edge: `"pad"` starts a window at every step whose outcome is known. `"drop"` keeps only unpadded ones.
        **options: See `Options`.
    """
    spec = spec_builders.make_dynamics_spec(_get_example(data), horizon, observations, actions, outputs, edge)
    return _build_pipeline(data, spec, options)


def transitions(
    data: Rollouts | MutableSource,
    n_step: int = 1,
    gamma: float = 0.99,
    history: int | None = None,
    keys: KeyNames = None,
    **options: Unpack[Options],
) -> BatchPipeline:
    """Build batches of `{observation, "next/" + observation, action, reward, "discount", "done", "terminated"}`.

    The reward is the discounted sum over up to `n_step` steps, so a Q-learning target is
    `reward + discount * value(next)`. The discount is 0 where the task ended, but not at a time limit.
    `"mask/next/" + observation` is false where that row is padding. An info with a final row gets a `next/` key too.

    Args:
        data: The rollouts, or a `ReplayBuffer`.
        n_step: The maximum number of steps that a transition spans. An episode's end or a goal cuts it short.
        gamma: The discount per step.
        history: Stack this many observations, the newest last. An episode's first one is repeated.
        keys: The default is the observations, the actions and the reward.
        **options: See `Options`.
    """
    spec = spec_builders.make_transitions_spec(_get_example(data), n_step, gamma, history, keys)
    return _build_pipeline(data, spec, options)


def episodes(data: Rollouts | MutableSource, keys: KeyNames = None, **options: Unpack[Options]) -> BatchPipeline:
    """Build batches of whole episodes: each one's window from step 0, as long as the batch's longest episode.

    Args:
        data: The rollouts, or a `ReplayBuffer`.
        keys: The default is the observations, the actions and the reward.
        **options: See `Options`. They count episodes.
    """
    return _build_pipeline(data, spec_builders.make_episodes_spec(_get_example(data, step_count=1), keys), options)


def build_part_pipeline(pipeline: BatchPipeline, index: int, part_count: int) -> BatchPipeline | None:
    """Return part `index` of `pipeline`, or `None` if that is empty. Together, the parts have all its batches."""
    if pipeline.source is not None:
        raise ValueError("A buffer can be sampled only in the process that writes to it. Use num_workers=0.")
    data, options = pipeline.data, dataclasses.replace(pipeline.options, batch_size=pipeline.batch_size)
    windows = select_windows(data, pipeline.spec, options)
    unit_count, unit_size = (windows.count, 1) if options.repeat else (pipeline.batch_count or 0, pipeline.batch_size)
    part_count = min(part_count, unit_count)
    if index >= part_count:
        return None
    offsets = np.append(-(-np.arange(part_count) * unit_count // part_count) * unit_size, windows.count)
    part = _build_epoch_pipeline(data, select_part(data, windows, offsets, index), options)
    part.state.seed, part.state.worker_index = pipeline.state.seed, pipeline.state.worker_index * part_count + index
    return part


def _build_epoch_pipeline(data: Rollouts, windows: EpochWindows, options: ResolvedOptions) -> BatchPipeline:
    plan = plan_memory(data, windows)
    return BatchPipeline(data, windows.spec, options, choose_sampler(data, windows, options.shuffle, plan.shards), plan)


def _build_pipeline(data: Rollouts | MutableSource, spec: WindowSpec, user_options: Options) -> BatchPipeline:
    """Choose the sampler and the memory plan for `spec` on `data`."""
    options = ResolvedOptions.from_options(user_options)
    if isinstance(data, Rollouts):
        return _build_epoch_pipeline(data, select_windows(data, spec, options), options)
    sampler = (ReplaySampler if options.repeat else SnapshotSampler)(data, spec, options)
    example = _get_example(data)
    find_anchors(example, spec)  # Raises if no window can ever fit the buffer.
    return BatchPipeline(example, spec, options, sampler, MemoryPlan(budget=0, gatherers={}), source=data)


def _get_example(data: Rollouts | MutableSource, step_count: int | None = None) -> Rollouts:
    """Return `data` or, since a buffer may still be empty, one episode with its keys and its maximum length."""
    if isinstance(data, Rollouts):
        return data
    if not isinstance(data, MutableSource):
        raise TypeError(f"data must come from tfh5rl.open or from_episodes, or be a buffer, got {type(data).__name__}.")
    with data.lock_snapshot() as snapshot:
        return snapshot.make_example(step_count or snapshot.max_episode_steps)
