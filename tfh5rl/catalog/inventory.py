"""Lists every dataset of a file, reusing the object headers that its layout has already read."""

from collections.abc import Collection
from typing import Any, NamedTuple

from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group


class Inventory(NamedTuple):
    """The datasets of one file, and the error of each member that could not be opened, by path."""

    arrays: list[Array]
    errors: dict[str, DataError]


class TrackedGroup(Group):
    """A group that caches the members and datasets that it has returned."""

    __slots__ = ("_cached_arrays", "_cached_members")

    def __init__(self, group: Group):
        Group.__init__(self, group.file, group.path, group._links, group._addresses)
        self._cached_arrays: tuple[Array, ...] | None = None
        self._cached_members: dict[str, Any] = {}

    def get(self, path: str) -> Any:
        name, _, rest = path.partition("/")
        if (member := self._cached_members.get(name)) is None and name in self._links:
            member = self._get_member(name)
            member = self._cached_members[name] = TrackedGroup(member) if type(member) is Group else member
        if not rest:
            return member
        return member.get(rest) if isinstance(member, Group) else None

    def arrays(self) -> dict[str, Array]:
        arrays = Group.arrays(self)
        self._cached_arrays = tuple(arrays.values())
        return arrays

    def fill_inventory(self, inventory: Inventory, ignored_paths: Collection[str]) -> None:
        """Add every dataset in or below this group to `inventory`. Members at `ignored_paths` are not opened."""
        if self._cached_arrays is not None:
            inventory.arrays.extend(self._cached_arrays)
            self._cached_arrays = None  # Objects that outlive the scan cost a garbage collection.
            return
        prefix = f"{self.path}/" if self.path else ""
        for name in self.names:
            if ignored_paths and prefix + name in ignored_paths:
                continue
            try:
                member = self._cached_members.get(name)
                if isinstance(member, TrackedGroup):
                    member.fill_inventory(inventory, ignored_paths)
                elif isinstance(member := self.get(name), Group):
                    inventory.arrays.extend(member.arrays().values())  # `arrays` detects link cycles.
                elif member is not None:
                    inventory.arrays.append(member)
            except DataError as error:
                inventory.errors[prefix + name] = error
