"""Recording an env's steps under the key names of a dataset."""

from collections.abc import Mapping
from typing import Any

from tfh5rl.errors import format_names
from tfh5rl.evaluation.matching import match_names
from tfh5rl.recording.sink import Sink
from tfh5rl.recording.wrapper import StepWriter
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.names import flatten_tree


def find_stored_names(env: Any, spec: EnvSpec, rename: Mapping[str, str]) -> dict[str, str]:
    """Return the stored name in `spec` of each key of `env` that has one. `rename` is that of a `Policy`."""
    env_spec = EnvSpec.from_env(env)
    names = {"rewards": spec.source(spec.reward_name)} if spec.reward_name else {}
    rename = {old: spec.source(new) if new in spec else new for old, new in rename.items()}
    roles = (env_spec.observation_names, spec.observation_names), (env_spec.action_names, spec.action_names)
    for env_names, keys in roles:
        stored = dict.fromkeys(spec.list_sources(*keys))
        matches = {spec.source(key): name for key, name in match_names(env_names, keys, rename).items()}
        matches |= match_names(env_names, stored, rename)
        if stored and not matches:
            problem = f"spec has the keys {format_names(stored)}, but the env has {format_names(env_names)}."
            raise ValueError(f"{problem} Pass a Policy with rename=.")
        names |= {name: key for key, name in matches.items()}
    return names


class RenamingWriter:
    """A `StepWriter` that forwards to `sink`, with the keys in `names` renamed."""

    def __init__(self, sink: StepWriter, names: Mapping[str, str]):
        self._sink, self._names = sink, names
        self.end_episode, self.close = sink.end_episode, sink.close

    def use_env(self, env: Any) -> None:
        """Prepare the sink for `env`, whose renamed spaces replace a missing spec."""
        if isinstance(self._sink, Sink):
            spec = EnvSpec.from_env(env)
            roles = spec.observation_names, spec.action_names
            observations, actions = ({self._names.get(key, key): spec[key] for key in keys} for keys in roles)
            self._sink._schema.apply_env_spec(EnvSpec(observations, actions))
        self._sink.use_env(env)

    def reset(self, observation: Any, info: Any, *, lane: int, attrs: Any = None) -> None:
        self._sink.reset(self._rename("observations", observation), info, lane=lane, attrs=attrs)

    def step(self, action: Any, observation: Any, *outcome: Any, lane: int) -> None:
        self._sink.step(self._rename("actions", action), self._rename("observations", observation), *outcome, lane=lane)

    def _rename(self, role: str, value: Any) -> Any:
        leaves = {self._names.get(name, name): leaf for name, leaf in flatten_tree(role, value).items()}
        return leaves[role] if leaves.keys() == {role} else leaves
