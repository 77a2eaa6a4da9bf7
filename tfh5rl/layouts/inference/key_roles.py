"""Inference of key roles from conventional names. Matching ignores letter case and separators."""

import enum
import functools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tfh5rl.errors import DataError, format_names
from tfh5rl.layouts.inference.datasets import Arrays
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.names import expand_groups, filter_by_prefix, natural_sort_key

SPLIT_NAME = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?|eval", re.IGNORECASE)
EPISODE_NAME = re.compile(r"((episode|ep|traj|trajectory|demo|rollout|run|trial)[-_]?)?[0-9]+", re.IGNORECASE)
_OBSERVATIONS = ("observations", "observation", "obs")
_STATES = ("states", "state")
_IMAGES = ("images", "image", "imgs", "img", "pixels", "rgb")
_SENSORS = (*_IMAGES, "frames", "depth", "qpos", "qvel", "proprio")
_ACTIONS = ("actions", "action", "acts", "act", "acs")
_REWARDS = ("rewards", "reward", "rews", "rew")
_KNOWN_EXTRAS = ("time", "times", "timestamp", "timestamps", "info", "infos", "success")
_OBSERVATION_COMPONENT = re.compile(r"(observations?|obs)[._](?!next$).+", re.IGNORECASE)
_NEXT_OBSERVATION = re.compile(r"(next|new)(obs|observations?|states?)|(obs|observations?|states?)next")
_EPISODE_STATISTIC = re.compile(r"(episode|ep|traj|trajectory)?returns?|(episode|ep|traj|trajectory|total)rew(ard)?s?")
_METADATA = re.compile(r"(meta|metadata|config|stats|statistics)(/.*)?|[^/]*[._](mean|std|min|max)", re.IGNORECASE)


class BoundaryKind(enum.Enum):
    """How a key encodes episode boundaries. Each value lists regular expressions for its normalized names."""

    TERMINAL = "terminals? terminateds? terminations? terminates? isterminal"
    DONE = "dones? isdone doneflags?"  # A termination, unless a time limit is flagged as well.
    NOT_DONE = "notdones? nonterminals?"
    TRUNCATED = "timeouts? truncateds? truncations? truncates? truncs?"
    LAST = "islast (episode|ep)(ends?|terminals?)"  # A flag per row, or a table of row indices.
    FIRST = "isfirst (episode|ep)(starts?|begins?|offsets?)"  # A flag per row, or a table of row indices.
    LENGTH = "(episode|ep|traj|trajectory)(lengths?|lens?)"
    EPISODE = "episodes? (episode|ep|traj|trajectory)(ids?|idxs?|index|indices|nums?|numbers?)"
    STEP = "(time)?steps? (step|frame)(ids?|idx|index)"


TERMINATION_KINDS = {BoundaryKind.TERMINAL, BoundaryKind.DONE, BoundaryKind.NOT_DONE}
OUTCOME_KINDS = {*TERMINATION_KINDS, BoundaryKind.TRUNCATED}
_PATTERNS = {kind: re.compile(kind.value.replace(" ", "|")) for kind in BoundaryKind}


class Roles(NamedTuple):
    """The keys of each role. `next_keys` maps an observation key to its next-observation key."""

    observations: list[str]
    actions: list[str]
    reward: str | None
    next_keys: dict[str, str]


def is_metadata(key: str) -> bool:
    """Return whether `key` is named like metadata, such as `config/seed` or `obs_mean`."""
    return bool(_METADATA.fullmatch(key))


def is_episode_statistic(key: str) -> bool:
    """Return whether `key` is named like a table with one value per episode, such as `returns`."""
    return bool(_EPISODE_STATISTIC.fullmatch(_normalize(key)))


def count_roles(names: Collection[str]) -> int:
    """Return how many of the two roles, observation and action, have a conventional name among `names`."""
    return bool(_match_observations(names)) + bool(_match_names(_ACTIONS, names))


def find_boundary_keys(keys: Iterable[str]) -> dict[str, BoundaryKind]:
    """Return the kind of each of `keys` that is named like a boundary key."""
    return {key: kind for key in keys for kind, pattern in _PATTERNS.items() if pattern.fullmatch(_normalize(key))}


def has_next_key(names: Iterable[str]) -> bool:
    """Return whether one of `names` is like `next_obs`. Rows are then whole transitions, and must not be shifted."""
    return any(_NEXT_OBSERVATION.fullmatch(_normalize(name)) for name in names)


def has_observation_key(names: Iterable[str]) -> bool:
    """Return whether one of `names` is conventional for an observation or a state."""
    return bool(_match_names(_OBSERVATIONS + _STATES, names))


def has_transition_key(names: Collection[str]) -> bool:
    """Return whether one of `names` is conventional for an action, a reward, an end flag or a next observation."""
    has_end_flag = not OUTCOME_KINDS.isdisjoint(find_boundary_keys(names).values())
    return has_end_flag or bool(_match_names(_ACTIONS + _REWARDS, names)) or has_next_key(names)


def make_roles(arrays: Arrays, observations: list[str], actions: list[str], reward: str | None) -> Roles:
    """Expand `observations`, `actions` and `reward` to keys of `arrays`, and find the next-observation keys."""
    by_normalized = {_normalize(key): key for key in arrays}
    keys = sorted(arrays, key=natural_sort_key)
    observations = filter_by_prefix(observations, keys)
    next_keys: dict[str, str] = {}
    for key in observations:
        head, _, tail = map(_normalize, key.partition("/"))
        synonyms = next((family for family in (_OBSERVATIONS, _STATES) if head in family), ())
        names = (name + tail for stem in (head, *synonyms) for name in (f"next{stem}", f"{stem}next", f"new{stem}"))
        next_key = next(filter(None, map(by_normalized.get, names)), None)
        if next_key and next_key not in (*observations, *next_keys.values()):
            next_keys[key] = next_key
    return Roles(observations, filter_by_prefix(actions, keys), reward if reward in arrays else None, next_keys)


def find_roles(arrays: Arrays, spec: EnvSpec | None, allow_missing: bool = False) -> Roles:
    """Return the roles of `arrays` from `spec` or, without one, from their names.

    Raises:
        DataError: If several keys match one role or, unless `allow_missing`, an unknown key may have a missing role.
    """
    _, names = _list_keys_and_roots(arrays)
    observations, actions = _match_observations(names), _match_names(_ACTIONS, names)
    if spec is not None:
        observations = spec.list_sources(*spec.observation_names) or observations
        actions = spec.list_sources(*spec.action_names) or actions[:1]
        reward = spec.reward_name and expand_groups(spec.list_sources(spec.reward_name), arrays)[0]
        return make_roles(arrays, observations, actions, reward)
    rewards = _match_names(_REWARDS, names)
    roles = make_roles(arrays, observations, actions, next(iter(rewards), None))
    candidates = {"observation": _match_names(_OBSERVATIONS + _STATES, names), "action": actions, "reward": rewards}
    for role, matches in candidates.items():
        if len(matches) > 1:
            raise make_ambiguous_roles_error(f"Any of {format_names(matches)} could be the {role}.", arrays)
    if not allow_missing and has_unassigned_role(arrays, roles):
        role = "action" if observations else "observation"
        raise make_ambiguous_roles_error(f"No key has a conventional name for an {role}.", arrays)
    return roles


def list_unknown_keys(arrays: Arrays, roles: Roles) -> list[str]:
    """Return the non-scalar keys of `arrays` that have neither one of `roles` nor another conventional name."""
    keys, names = _list_keys_and_roots(arrays)
    known_names = {*find_boundary_keys(names), *_match_names(_KNOWN_EXTRAS + _REWARDS, names)}
    known_names |= {key.partition("/")[0] for key in (*roles.observations, *roles.actions, *roles.next_keys.values())}
    return [key for key in keys if key.partition("/")[0] not in known_names]


def has_unassigned_role(arrays: Arrays, roles: Roles) -> bool:
    """Return whether `roles` lacks the observation, or lacks the action while an unknown key of `arrays` may be it."""
    return not roles.observations or (not roles.actions and bool(list_unknown_keys(arrays, roles)))


def make_ambiguous_roles_error(problem: str, arrays: Arrays) -> DataError:
    """Return an error that states `problem`, lists the keys of `arrays`, and asks for their roles."""
    keys, _ = _list_keys_and_roots(arrays)
    shapes = ", ".join(f"{key!r} {arrays[key].shape}" for key in keys[:30]) + ", ..." * (len(keys) > 30)
    spec = "tfh5rl.EnvSpec(observations=..., actions=...)"
    return DataError(f"{problem} Keys: {shapes}. Set their roles with spec={spec}, or pass a custom layout=...")


@functools.lru_cache(maxsize=4096)
def _normalize(name: str) -> str:
    return re.sub(r"[-_. /]", "", name.lower())


def _list_keys_and_roots(arrays: Arrays) -> tuple[list[str], list[str]]:
    """Return the non-scalar keys of `arrays` in natural order, and their distinct first path components."""
    keys = sorted((key for key in arrays if arrays[key].shape), key=natural_sort_key)
    return keys, list(dict.fromkeys(key.partition("/")[0] for key in keys))


def _match_names(conventional_names: Collection[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if _normalize(name) in conventional_names]


def _match_observations(names: Collection[str]) -> list[str]:
    """Return the observation `names`. One like `obs` is the whole observation, while a state may come with images."""
    components = [name for name in names if _OBSERVATION_COMPONENT.fullmatch(name) and not is_metadata(name)]
    states = _match_names(_STATES, names)
    sensors = _match_names(_IMAGES if states else _SENSORS, names)
    return _match_names(_OBSERVATIONS, names) or states + components + sensors
