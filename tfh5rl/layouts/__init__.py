"""One module per producer. Each recognises its files, and lists their episodes and keys."""

from tfh5rl.catalog.builder import Layout, Listing, Rows
from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import format_suggestion
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts import (
    agibot,
    aloha,
    arobocar,
    d3rlpy,
    d4rl,
    dqn,
    droid,
    homemade,
    kkelchte,
    land,
    lerobot,
    libero,
    maniskill,
    minari,
    recorded,
    robohive,
    robomimic,
    robomind,
    robonet,
    robotwin,
    stable_worldmodel,
    tianshou,
    vd4rl,
)
from tfh5rl.layouts.homemade import Homemade

__all__ = ["LAYOUTS", "Homemade", "Layout", "Listing", "Rows", "detect_layout", "get_layout"]
__all__ += ["Array", "Column", "Group", "RowRanges", "RowSpec"]  # For a layout of the user's own.

LAYOUTS: list[Layout] = [
    recorded,
    minari,
    d3rlpy,
    tianshou,
    stable_worldmodel,
    maniskill,
    libero,
    robomimic,
    robohive,
    aloha,
    droid,
    agibot,
    robotwin,
    robomind,
    robonet,
    vd4rl,
    d4rl,
    dqn,
    kkelchte,
    arobocar,
    land,
    homemade,
]
"""The layouts in detection order. Several have all the keys of a later one, and the last accepts any file."""


def detect_layout(root: Group) -> Layout:
    """Return the first of `LAYOUTS` that recognises the file of `root`."""
    return next(layout for layout in LAYOUTS if layout.recognise(root))


def get_layout(name: str) -> Layout:
    """Return the built-in layout called `name`."""
    by_name = {layout.name: layout for layout in (*LAYOUTS, lerobot)}
    if name not in by_name:
        raise ValueError(f"There is no layout {name!r}. {format_suggestion(name, by_name)}")
    return by_name[name]
