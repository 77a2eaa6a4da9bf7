"""Inference of episodes from numbered key names, such as `states_0`, `actions_0`, `states_1` and `actions_1`."""

import re
from collections.abc import Iterable

from tfh5rl.layouts.inference import key_roles
from tfh5rl.layouts.inference.datasets import Arrays
from tfh5rl.spec import EnvSpec

_EPISODE_SUFFIX = re.compile(r"[-_.](episode|ep|traj|trajectory|demo|rollout|run|trial)$", re.IGNORECASE)
_NUMBER_SUFFIX = re.compile(r"(.*?[^-_.0-9])[-_.]?([0-9]{1,18})")


def list_stems(names: Iterable[str]) -> set[str]:
    """Return the `names` that end with a number, without that number."""
    return {_EPISODE_SUFFIX.sub("", match[1]) for match in map(_NUMBER_SUFFIX.fullmatch, names) if match}


def split_by_number(arrays: Arrays, spec: EnvSpec | None) -> dict[str, Arrays]:
    """Return the arrays of each episode number, keyed without it, or `{}` unless the numbers denote episodes.

    Numbers also denote cameras, agents and vector components. Those have equal row counts, and usually share an
    unnumbered per-step key, or lack an observation or an action of their own.
    """
    sources = {key.partition("/")[0] for key in spec.list_sources(*spec)} if spec else set()
    episodes: dict[int, Arrays] = {}
    shared_row_counts = set()
    for key, array in arrays.items():
        head, separator, tail = key.partition("/")
        if match := _NUMBER_SUFFIX.fullmatch(head):
            episode = episodes.setdefault(int(match[2]), {})
            stem = _EPISODE_SUFFIX.sub("", match[1]) + separator + tail
            # A numbered group such as `scene_0` is an episode or a sensor, unless it is named like a role.
            is_other_group = tail and not (key_roles.count_roles([match[1]]) or match[1] in sources)
            is_other_group = is_other_group and not key_roles.has_next_key([match[1]])
            if is_other_group or head in sources or stem in episode:
                return {}
            episode[stem] = array
        elif array.shape and key_roles.count_roles([head]):
            return {}
        elif len(array) > 1 and not key_roles.is_episode_statistic(key):
            shared_row_counts.add(len(array))
    row_counts = {max(map(len, episode.values())) for episode in episodes.values()}
    if not episodes or any(row_counts <= {count - 1, count, count + 1} for count in shared_row_counts):
        return {}
    stems = {key.partition("/")[0] for episode in episodes.values() for key in episode}
    if len(row_counts) == 1 or len(stems) == 1:
        has_roles = key_roles.count_roles(stems) and key_roles.has_transition_key(stems) and len(stems) > 1
        complete_count = sum(stems == {key.partition("/")[0] for key in episode} for episode in episodes.values())
        # An interrupted writer leaves the last episode incomplete.
        is_complete = complete_count == len(episodes) or complete_count >= max(2, len(episodes) - 1)
        is_named = bool(sources & stems) or bool(has_roles)
        if not (is_complete and (is_named or (len(row_counts) > 1 and key_roles.has_observation_key(stems)))):
            return {}
    return {str(number): episodes[number] for number in sorted(episodes)}
