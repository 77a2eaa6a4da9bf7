"""Importing the libraries of the `video` extra on first use."""

import importlib
from typing import Any


def import_video_library(name: str) -> Any:
    """Return the module `name` of PyAV or pyarrow, or raise an `ImportError` that names the extra."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        problem = f"Video and LeRobot datasets need the module {name!r}."
        raise ImportError(f"{problem} Install it with: pip install 'tfh5rl[video]'") from error
