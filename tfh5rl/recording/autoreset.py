"""Workarounds for two bugs in the autoreset of Gymnasium 1.4 that would put false steps into a recording.

In `SAME_STEP` mode, `final_obs` is not copied, so the reset of an env that reuses its array overwrites it. In
`NEXT_STEP` mode without shared memory, `reset` does not clear a worker's pending autoreset, so the next `step` resets.

An `AsyncVectorEnv` exposes neither its workers' envs nor that flag. So the private functions here run inside the
workers, through `set_attr` and `call`, and take both from the local variables of the worker's loop.
"""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

_ATTRIBUTE = "_tfh5rl_call_with_locals"

type _Locals = MutableMapping[str, Any]


def step_preserving_final(env: Any, actions: Any) -> Any:
    """Return `env.step(actions)` for a `SAME_STEP` env, with each `final_obs` of a `SyncVectorEnv` copied first."""
    if not isinstance(base := env.unwrapped, SyncVectorEnv):
        return env.step(actions)
    original_envs = base.envs
    try:  # Ctrl-C could skip the exit of a context manager.
        base.envs = [_CopyFinalStep(sub_env) for sub_env in original_envs]
        return env.step(actions)
    finally:
        base.envs = original_envs


def prepare_workers(env: Any) -> None:
    """Make an `AsyncVectorEnv` keep its final observations, and raise if its resets cannot be detected."""
    if _is_async(env, AutoresetMode.SAME_STEP):
        _call_workers(env, _patch_step, "env")
    find_pending_resets(env)


def find_pending_resets(env: Any) -> set[int]:
    """Return the indices of the envs that will ignore their next action and reset, even after a call to `reset`."""
    flags = _call_workers(env, _get_autoreset, "autoreset") if _keeps_pending_resets(env) else ()
    return {index for index, is_pending in enumerate(flags) if is_pending}


def cancel_pending_resets(env: Any) -> None:
    """Make the first `step` of `env` after its next `reset` apply the action, instead of resetting again."""
    if _keeps_pending_resets(env):
        _call_workers(env, _clear_autoreset, "autoreset")


class _CopyFinalStep(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        return _step_and_copy_final(self.env.step, action)


def _step_and_copy_final(step: Callable[[Any], Any], action: Any) -> Any:
    """Return `step(action)`. If the episode has ended, the result shares no array with the env."""
    result = observation, reward, terminated, truncated, info = step(action)
    if not (terminated or truncated):
        return result
    return copy.deepcopy(observation), copy.copy(reward), terminated, truncated, _copy_arrays(info)


def _is_async(env: Any, mode: AutoresetMode) -> bool:
    return isinstance(env.unwrapped, AsyncVectorEnv) and env.unwrapped.autoreset_mode == mode


def _keeps_pending_resets(env: Any) -> bool:
    return _is_async(env, AutoresetMode.NEXT_STEP) and not env.unwrapped.shared_memory


def _call_workers(env: Any, function: Callable[[_Locals], bool], variable: str) -> tuple[bool, ...]:
    env.unwrapped.set_attr(_ATTRIBUTE, _call_with_locals)
    results = env.unwrapped.call(_ATTRIBUTE, function, variable)
    if None in results:
        problem = f"The worker of {env.unwrapped} has no variable {variable!r}, so its resets cannot be detected."
        raise ValueError(f"{problem} Use the default worker, or shared_memory=True with autoreset_mode=NEXT_STEP.")
    return results


def _call_with_locals(function: Callable[[_Locals], bool], variable: str) -> bool | None:
    worker_locals = sys._getframe(1).f_locals
    return function(worker_locals) if variable in worker_locals else None


def _patch_step(worker_locals: _Locals) -> bool:
    env = worker_locals["env"]
    if getattr(env.step, "func", None) is not _step_and_copy_final:
        env.step = functools.partial(_step_and_copy_final, env.step)
    return True


def _get_autoreset(worker_locals: _Locals) -> bool:
    return bool(worker_locals["autoreset"])


def _clear_autoreset(worker_locals: _Locals) -> bool:
    worker_locals["autoreset"] = False
    return True


def _copy_arrays(value: Any) -> Any:
    """Return `value` with its arrays copied. This is not a deep copy, since an info may contain any object."""
    if isinstance(value, Mapping):
        return {key: _copy_arrays(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_arrays, value))
    return value.copy() if isinstance(value, np.ndarray) else value
