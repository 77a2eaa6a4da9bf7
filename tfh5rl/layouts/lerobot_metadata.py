"""The `meta` directory of a LeRobot dataset: its manifest, episodes and tasks."""

import json
import re
from typing import Any

from tfh5rl.columns.parquet import open_parquet
from tfh5rl.errors import DataError
from tfh5rl.io.files import File

_MAX_JSON_BYTES = 256 << 20
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?[0-9]?d))?\}")
_EPISODES_PATH = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"


def read_text(file: File) -> str:
    """Return the contents of the JSON or JSON Lines `file`."""
    if file.size > _MAX_JSON_BYTES:
        raise DataError(f"The metadata has {file.size:,} bytes. Expected at most {_MAX_JSON_BYTES:,}.", file.name)
    file.read_into(0, memoryview(data := bytearray(file.size)))
    return data.decode()


def format_path(template: str, **values: Any) -> str:
    """Return `template` with `values` filled in. Unlike `str.format`, this reads no attribute that it names."""
    return _PLACEHOLDER.sub(lambda match: format(values[match[1]], match[2] or ""), template)


def read_episodes(directory: File, info: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a record for each episode, with the columns that v3.0 has for its length, tasks and locations."""
    if info["codebase_version"] != "v3.0":
        return _read_json_lines(directory.open_linked("meta/episodes.jsonl"))
    records: list[dict[str, Any]] = []
    chunk_index = file_index = 0
    while len(records) < info["total_episodes"]:
        try:
            file = directory.open_linked(_EPISODES_PATH.format(chunk_index, file_index))
        except DataError:
            if not file_index:
                raise
            chunk_index, file_index = chunk_index + 1, 0
            continue
        with open_parquet(file) as reader:
            names = [name for name in reader.schema_arrow.names if not name.startswith("stats/")]
            records += reader.read(names, use_threads=False).to_pylist()
        file_index += 1
    return records


def read_tasks(directory: File, info: dict[str, Any]) -> dict[int, str]:
    """Return the text of each `task_index`."""
    if info["codebase_version"] != "v3.0":
        return {row["task_index"]: row["task"] for row in _read_json_lines(directory.open_linked("meta/tasks.jsonl"))}
    with open_parquet(directory.open_linked("meta/tasks.parquet")) as reader:
        columns = reader.read(use_threads=False).to_pydict()
    texts = columns["task" if "task" in columns else "__index_level_0__"]  # The index of a pandas table.
    return dict(zip(columns["task_index"], texts, strict=True))


def _read_json_lines(file: File) -> list[dict[str, Any]]:
    return [json.loads(line) for line in read_text(file).split("\n") if line.strip()]
