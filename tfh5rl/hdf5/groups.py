"""A read-only view of a file's groups, which layouts inspect."""

import bisect
from collections.abc import Hashable, Iterator, KeysView
from typing import Any

import h5py
import numpy as np

from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError, format_suggestion
from tfh5rl.hdf5 import external, formats, headers, prefetch
from tfh5rl.hdf5.arrays import Array, read_attrs
from tfh5rl.hdf5.chunk_index import UNKNOWN_ADDRESS, UNWRITTEN
from tfh5rl.hdf5.formats import StorageFormat
from tfh5rl.hdf5.handles import open_h5py, pause_collector
from tfh5rl.hdf5.limits import check_links
from tfh5rl.io.files import File
from tfh5rl.utils.names import natural_sort_key

_MAX_DEPTH = 32

type Links = dict[str, int | None]

_element_formats: dict[Hashable, StorageFormat] = {}
_formats: dict[Hashable, StorageFormat] = {}


class Group:
    """A group in a file. Like h5py's, it has `attrs`, and returns its members by name or by path.

    Attributes:
        file: The file that contains the group.
        path: The path in `file`, which is empty for the root.
    """

    __slots__ = ("_addresses", "_groups", "_links", "_sorted_names", "file", "path")

    def __init__(self, file: File, path: str, links: Links, addresses: Links | None = None):
        """Wrap `links`, whose addresses `headers` can parse. `addresses` has all known ones, for prefetching."""
        self.file, self.path, self._links, self._addresses = file, path, links, addresses or links
        self._sorted_names: list[str] | None = None
        self._groups: dict[str, Group] | None = None if path else {}  # Only the root caches its subgroups.

    @classmethod
    def open_root(cls, file: File) -> Group:
        """Return the root group of `file`."""
        try:
            address = headers.read_root_address(file)
        except headers.PARSE_ERRORS:
            address = None
        root = _load_member(file, "", address)
        assert isinstance(root, Group)
        return root

    @property
    def attrs(self) -> dict[str, Any]:
        return read_attrs(self.file, self.path)

    def read_attr(self, name: str) -> Any:
        """Return the attribute `name`, or `None`. The other attributes, which may be large, are not read."""
        with open_h5py(self.file) as handle:
            path = self.path.encode() or b"/"
            if not h5py.h5a.exists(handle.id, name.encode(), obj_name=path):
                return None
            attribute = h5py.h5a.open(handle.id, name.encode(), obj_name=path)
            datatype = attribute.get_type()
            if attribute.shape == () and datatype.get_class() == h5py.h5t.INTEGER:
                attribute.read(number := np.empty((), np.int64), h5py.h5t.NATIVE_INT64)  # Twice as fast as `attrs`.
                return int(number)
            if not datatype.dtype.hasobject:
                return handle[path].attrs[name]
        with open_h5py(self.file, validate_heaps=True) as handle:
            return handle[path].attrs[name]

    @property
    def names(self) -> KeysView[str]:
        """The names of its members, as a set."""
        return self._links.keys()

    def __iter__(self) -> Iterator[str]:
        """Iterate over the member names in natural order."""
        return iter(sorted(self._links, key=natural_sort_key))

    def __len__(self) -> int:
        return len(self._links)

    def __repr__(self) -> str:
        return f"<Group {self.path or '/'!r} of {len(self)} members>"

    def __contains__(self, path: str) -> bool:
        return path in self._links or ("/" in path and self.get(path) is not None)

    def __getitem__(self, path: str) -> Any:
        """Return the `Group` or `Array` at `path`."""
        member = self.get(path)
        if member is None:
            problem = f"The group or dataset {path!r} is missing. {format_suggestion(path, self._links)}"
            raise DataError(problem, self.file.name, key=self._join_path(path))
        return member

    def get(self, path: str) -> Any:
        """Return the `Group` or `Array` at `path`, or `None` if there is neither."""
        name, _, rest = path.partition("/")
        member = self._get_member(name) if name in self._links else None
        if not rest:
            return member
        return member.get(rest) if isinstance(member, Group) else None

    def arrays(self) -> dict[str, Array]:
        """Return every dataset in or below this group by relative path. A compound dataset has one per field."""
        arrays: dict[str, Array] = {}
        pending: list[tuple[str, Group]] = [("", self)]
        link_count = 0
        while pending:
            prefix, group = pending.pop()
            link_count += len(group._links)
            check_links(link_count, self.file)
            if prefix.count("/") > _MAX_DEPTH:
                problem = f"Groups nest deeper than the limit of {_MAX_DEPTH} levels. Remove the cyclic link."
                raise DataError(problem, self.file.name, key=self._join_path(prefix.partition("/")[0]))
            for name in group._links:
                member = group._get_member(name)
                if isinstance(member, Array):
                    arrays[prefix + name] = member
                elif member is not None:
                    pending.append((f"{prefix}{name}/", member))
        return arrays

    def _get_member(self, name: str) -> Group | Array | None:
        if self._groups and name in self._groups:
            return self._groups[name]
        if self.file.request_bytes:
            self._prefetch_members(name)
        member = _load_member(self.file, self._join_path(name), self._links[name])
        if self._groups is not None and isinstance(member, Group):
            self._groups[name] = member
        return member

    def _prefetch_members(self, name: str) -> None:
        """Prefetch the member `name` with its neighbours in natural order, in which layouts visit them."""
        address = self._addresses.get(name)
        if address is not None and address not in prefetch.get_cached_headers(self.file):
            self._sorted_names = self._sorted_names or list(self)
            first = bisect.bisect_left(self._sorted_names, natural_sort_key(name), key=natural_sort_key)
            first -= first % prefetch.MAX_MEMBERS
            following = self._sorted_names[first : first + prefetch.MAX_MEMBERS]
            prefetch.prefetch_subtrees(self.file, [address, *filter(None, map(self._addresses.get, following))])

    def _join_path(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


class CompoundGroup(Group):
    """A compound dataset, or a nested compound in one, as a group whose members are its fields."""

    __slots__ = ("_dataset", "_members")

    def __init__(self, file: File, path: str, dataset_path: str, members: dict[str, Group | Array]):
        super().__init__(file, path, dict.fromkeys(members))
        self._dataset, self._members = Group(file, dataset_path, {}), members

    @property
    def attrs(self) -> dict[str, Any]:
        return self._dataset.attrs

    def read_attr(self, name: str) -> Any:
        return self._dataset.read_attr(name)

    def get(self, path: str) -> Any:
        return self._members[path] if path in self._members else super().get(path)  # A field name may contain "/".

    def _get_member(self, name: str) -> Group | Array:
        return self._members[name]


def _load_member(file: File, path: str, address: int | None) -> Group | Array | None:
    """Load the object at `path`, by parsing its header at `address` if possible and through h5py otherwise."""
    header = None
    if address is not None:
        try:
            cached = prefetch.get_cached_headers(file) if file.request_bytes else None
            header = cached[address] if cached and address in cached else headers.read_object(file, address)
        except headers.PARSE_ERRORS:
            pass
    if header is None:
        return _load_by_h5py(file, path, is_classic=address is not None)
    if isinstance(header, dict):
        return Group(file, path, header)
    format_key, shape, chunks, address, string_width = header
    cache_key = format_key, shape[1:], chunks, string_width
    if (format := _formats.get(cache_key)) is None:
        if len(_formats) > 100_000:
            _formats.clear()
            _element_formats.clear()
        if (element := _element_formats.get(format_key)) is None:
            with open_h5py(file, path) as handle:
                element = _element_formats[format_key] = _read_element_format(file, path, handle[path])
        if string_width:
            string = RowSpec((), np.dtype((bytes, string_width)))
            element = element._replace(stored=string, decoded=string)
        format = _formats[cache_key] = formats.with_shape(element, shape[1:], chunks)
    return Array(file, path, format, shape[0] if shape else None, address)


def _load_by_h5py(file: File, path: str, is_classic: bool) -> Group | Array | None:
    """Load the object at `path` through h5py. `is_classic` means that `headers` can parse this file's addresses."""
    with open_h5py(file, path or None) as handle:
        user_block_size = handle.id.get_create_plist().get_userblock()
        link, link_info = None, handle.id.links.get_info(path.encode()) if path else None
        if link_info and link_info.type != h5py.h5l.TYPE_HARD:
            link = handle.get(path, getlink=True)
        elif link_info and file.path and headers.is_virtual(file, user_block_size + link_info.u):
            _validate_property_heaps(file, path)
        if isinstance(link, h5py.ExternalLink) and handle.driver == "fileobj":  # HDF5 would look in this same file.
            if (linked := _load_link_target(file.open_linked(link.filename), link.path)) is None:
                raise _make_broken_link_error(file, path, link)
            return linked
        if isinstance(link, h5py.SoftLink | h5py.ExternalLink) and handle.get(path) is None:
            raise _make_broken_link_error(file, path, link)
        member = handle[path or "/"]
        if member.id.fileno != handle.id.fileno:
            linked_file, path = external.open_companion(file, member.file.filename), member.name
        elif isinstance(member, h5py.Group):
            addresses = _read_links_by_h5py(member)
            return Group(file, path, addresses if is_classic else dict.fromkeys(addresses), addresses)
        elif isinstance(member, h5py.Dataset) and member.shape is not None:
            return _load_dataset_by_h5py(file, path, member, user_block_size > 0)
        else:
            return None
    del member
    return _load_link_target(linked_file, path)


def _load_link_target(file: File, path: str) -> Group | Array | None:
    root = Group.open_root(file)
    return root.get(path.strip("/")) if path.strip("/") else root


def _read_element_format(file: File, path: str, dataset: h5py.Dataset) -> StorageFormat:
    if formats.get_dtype(dataset).hasobject:
        _validate_property_heaps(file, path)
    return formats.read_element_format(dataset)


def _validate_property_heaps(file: File, path: str) -> None:
    """Validate the global heaps that hold the virtual mappings or the variable-length fill value of `path`."""
    with open_h5py(file, path, validate_heaps=True) as handle:
        h5py.h5d.open(handle.id, path.encode()).get_create_plist()


def _make_broken_link_error(file: File, path: str, link: h5py.SoftLink | h5py.ExternalLink) -> DataError:
    target = f"{getattr(link, 'filename', '')}:{link.path}".lstrip(":")
    return DataError(f"The link to {target!r} is broken. Restore its target.", file.name, key=path)


def _read_links_by_h5py(group: h5py.Group) -> Links:
    links: Links = {}

    def add_link(name: bytes, link: Any) -> None:
        links[name.decode(errors="replace")] = link.u if link.type == h5py.h5l.TYPE_HARD else None

    with pause_collector():
        group.id.links.iterate(add_link, info=True)
    return links


def _load_dataset_by_h5py(file: File, path: str, dataset: h5py.Dataset, has_user_block: bool) -> Group | Array:
    element, dataset_shape, dataset_chunks = _read_element_format(file, path, dataset), dataset.shape, dataset.chunks
    if has_user_block:  # HDF5's releases disagree on whether addresses count it.
        element = element._replace(is_direct=False)

    def build_member(dtype: np.dtype, field: tuple[str, ...], outer_shape: tuple[int, ...]) -> Group | Array:
        dtype, subarray_shape = formats.split_subarray(dtype)
        member_path, element_shape = "/".join((path, *field)), outer_shape + subarray_shape
        if dtype.names:
            members = {name: build_member(dtype[name], (*field, name), element_shape) for name in dtype.names}
            return CompoundGroup(file, member_path, path, members)
        shape, chunks = dataset_shape + element_shape, dataset_chunks and dataset_chunks + element_shape
        leaf = formats.with_dtype(element._replace(field=field), dtype) if field or element_shape else element
        format = formats.with_shape(leaf, shape[1:], chunks)
        address = UNKNOWN_ADDRESS if chunks or not format.is_direct else dataset.id.get_offset() or UNWRITTEN
        return Array(file, member_path, format, shape[0] if shape else None, address)

    member = build_member(formats.get_dtype(dataset), (), ())
    if element.is_external:
        # Last, since opening many sources closes the handle of `dataset`.
        external.register_sources(file, path, dataset, _load_link_target)
    return member
