"""Home-made files: flat arrays with an end flag, or a group or file per episode."""

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import Literal

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import key_roles, structure, unknown_keys
from tfh5rl.layouts.inference.datasets import Arrays, drop_placeholders, require_dataset
from tfh5rl.layouts.inference.episode_splitter import EpisodeSplitter, is_episode_file
from tfh5rl.layouts.inference.key_roles import BoundaryKind, Roles
from tfh5rl.utils.names import to_name_list

name = "homemade"


class Homemade:
    """The layout of home-made files, with options for end flags that have unconventional names.

    Args:
        ends: The keys that are set on the last row of an episode. `[]` means that each file or group is one episode.
            By default, this is inferred from the key names.
        terminated: The key that is set on that row if the episode terminated, or `False` if no episode terminates.
            By default, this is inferred from the key names.
    """

    name = name

    def __init__(self, ends: str | Iterable[str] | None = None, terminated: str | Literal[False] | None = None):
        names = to_name_list(ends) if isinstance(ends, Iterable) else None
        if ends is not None and (names is None or not all(isinstance(key, str) and key for key in names)):
            raise TypeError(f"ends must be a key, a list of keys, or [] (one episode per file or group), not {ends!r}.")
        if not (terminated is None or terminated is False or (isinstance(terminated, str) and terminated)):
            raise TypeError(f"terminated must be one key, or False if no episode terminates, not {terminated!r}.")
        self._ends, self._terminated, self._can_terminate = names, terminated or None, terminated is not False

    def recognise(self, root: Group) -> bool:
        return True

    def read(self, root: Group, builder: Listing) -> None:
        builder.set_attrs(root)
        groups = structure.find_data_groups(root, builder)
        prefix = os.path.commonpath([os.path.dirname(path) for path in groups])
        roles_cache: dict[tuple[str, ...], tuple[Roles, dict[str, BoundaryKind], bool]] = {}
        has_padding = None  # If the first episode has no padding action, the others are not read to look for one.
        for path, group in groups.items():
            split = next(filter(key_roles.SPLIT_NAME.fullmatch, path.split("/")), None)
            relative_path = path[len(prefix) :].lstrip("/")
            with builder.split(split), builder.episode(path) if path else contextlib.nullcontext():
                for episode, arrays in structure.list_episode_arrays(relative_path, group, builder.spec):
                    arrays = drop_placeholders(arrays)
                    if (keys := tuple(arrays)) not in roles_cache:
                        roles = key_roles.find_roles(arrays, builder.spec, allow_missing=True)
                        if lacks_role := not builder.spec and key_roles.has_unassigned_role(arrays, roles):
                            unknown_keys.reject_model_weights(arrays)
                        roles_cache[keys] = roles, self._find_boundary_keys(arrays), lacks_role
                    roles, kinds, lacks_role = roles_cache[keys]
                    reference_key = None
                    if lacks_role and not roles.actions:
                        is_episode = structure.is_named_episode(episode, root)
                        reference_key = unknown_keys.find_reference_key(arrays, roles, is_episode)
                    make_splitter = functools.partial(EpisodeSplitter, builder, group, arrays, roles)
                    splitter = make_splitter(kinds, self._can_terminate, reference_key)
                    is_single = len(groups) == 1 or (lacks_role and os.path.basename(path) == split)
                    if self._is_flat(episode, splitter, root, is_single or bool(builder.episode_length)):
                        if is_single and not (kinds or roles.next_keys or is_episode_file(root)):
                            kinds = structure.add_boundary_table(arrays, root if len(groups) == 1 else group)
                            if not (kinds or builder.episode_length):
                                unknown_names = key_roles.list_unknown_keys(arrays, roles) if lacks_role else []
                                structure.reject_possible_flags(arrays, unknown_names)
                                unknown_keys.reject_multiple_episodes(arrays, unknown_names)
                            splitter = make_splitter(kinds, self._can_terminate, reference_key)
                        splitter.add_flat(ignore_file_name=bool(self._ends))
                    else:
                        is_padded = splitter.add_as_one_episode(episode or "0", detect_padding=has_padding is not False)
                        has_padding = has_padding or is_padded

    def _is_flat(self, episode: str, splitter: EpisodeSplitter, root: Group, assume_flat: bool) -> bool:
        """Return whether to split the group at path `episode`, instead of adding it as one episode.

        Explicit `ends` take precedence, then a name like an episode's, then `assume_flat`, then the flags.
        """
        if self._ends is not None or not episode:
            return self._ends != []
        if structure.is_named_episode(episode, root):
            return False
        return assume_flat or splitter.has_multiple_episodes()

    def _find_boundary_keys(self, arrays: Arrays) -> dict[str, BoundaryKind]:
        """Return the boundary keys of `arrays`: those with conventional names, plus `ends` and `terminated`."""
        kinds = key_roles.find_boundary_keys(arrays)
        for key in (*(self._ends or ()), *filter(None, [self._terminated])):
            require_dataset(arrays, key)
        if self._terminated:
            kinds = {key: BoundaryKind.LAST if kind is BoundaryKind.TERMINAL else kind for key, kind in kinds.items()}
            kinds[self._terminated] = BoundaryKind.TERMINAL
        return dict.fromkeys(self._ends or (), BoundaryKind.LAST) | kinds


recognise, read = Homemade().recognise, Homemade().read
