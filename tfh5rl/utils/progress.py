"""The progress bar for long operations."""

import contextlib
import sys
import types
import warnings
from typing import Any

_DELAY_SECONDS = 2.0  # The seconds before the bar is first drawn.


def open_progress_bar(total: int, description: str, unit: str = "B") -> contextlib.AbstractContextManager[Any]:
    """Return a bar with `update(n)` up to `total`. It is drawn after a delay, only on a terminal or in a notebook."""
    if "ipykernel" not in sys.modules and not (sys.stderr and sys.stderr.isatty()):
        # Even a disabled tqdm starts a thread.
        return contextlib.nullcontext(types.SimpleNamespace(update=lambda n=1: None))
    with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets a warning, and then text.
        from tqdm.auto import tqdm
    bar: Any = tqdm(total=total, desc=description, unit=unit, unit_scale=True, delay=_DELAY_SECONDS, leave=False)
    return bar
