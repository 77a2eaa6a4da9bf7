"""Steps of a vector env, which have one row per env."""

from typing import Any

from tfh5rl.columns.base import ColumnArrays
from tfh5rl.errors import DataError
from tfh5rl.recording.schema import EncodedStep, FlatSteps, Schema

# Shuffled rows of a task with few states can match by chance, but not with this many different observations.
_MIN_DISTINCT_MATCHES = 8

type LaneStep = tuple[int, Any, EncodedStep, bool | None]
"""The lane, the encoded observation, the encoded step, and `terminated` if the episode has ended."""


class AutoresetFilter:
    """Detects the row that Gymnasium's `NEXT_STEP` mode returns after an ending."""

    def __init__(self) -> None:
        self._final_observations: dict[int, Any] = {}

    def encode_steps(self, schema: Schema, batch: FlatSteps, skip_autoreset: bool | None) -> list[LaneStep]:
        """Encode the rows of `batch`, and treat autoreset rows as `skip_autoreset` specifies."""
        steps: list[LaneStep] = []
        final_observations, encode_observation = {}, schema.observations.encode_row
        flags = zip(batch.terminated.tolist(), batch.truncated.tolist(), strict=True)
        for lane, (terminated, truncated) in enumerate(flags):
            observation, has_ended = encode_observation(batch.observations, lane), terminated or truncated
            if skip_autoreset is not False and not has_ended and observation == self._final_observations.get(lane):
                if skip_autoreset:
                    continue
                raise DataError(
                    f"Row {lane} starts from the final observation of an episode that has ended. Pass "
                    "skip_autoreset=True to drop such rows, which are resets in Gymnasium's default NEXT_STEP mode, or "
                    "skip_autoreset=False to store them. In SAME_STEP mode, take next_observations from 'final_obs'."
                )
            next_observation = encode_observation(batch.next_observations, lane)
            action = schema.actions.encode_row(batch.actions_and_rewards, lane)
            step = next_observation, action, schema.rewards.encode_row(batch.actions_and_rewards, lane), None
            steps.append((lane, observation, step, terminated if has_ended else None))
            if has_ended:
                final_observations[lane] = next_observation
        self._final_observations = final_observations
        return steps


class VectorStepDetector:
    """Detects calls to `extend` whose rows continue the same rows of the previous call, instead of each other."""

    def __init__(self) -> None:
        self._expected_hashes: list[int | None] = []
        self._matched_hashes: set[int] = set()

    def check_call(self, batch: FlatSteps, episode_offsets: list[int]) -> None:
        """Raise `DataError` once enough rows have matched, in calls without a mismatch."""
        row_count = len(batch.terminated)
        if row_count < 2 or len(episode_offsets) - 1 <= row_count // 2:
            self._expected_hashes, self._matched_hashes = [], set()
            return
        hashes = _hash_rows(batch.observations)
        pairs = zip(self._expected_hashes, hashes, strict=False)
        continued = [(expected, actual) for expected, actual in pairs if expected is not None]
        if len(self._expected_hashes) == row_count and all(expected == actual for expected, actual in continued):
            self._matched_hashes.update(actual for _, actual in continued)
        else:
            self._matched_hashes = set()
        endings = zip(_hash_rows(batch.next_observations), (batch.terminated | batch.truncated).tolist(), strict=True)
        self._expected_hashes = [None if has_ended else row_hash for row_hash, has_ended in endings]
        if len(self._matched_hashes) >= _MIN_DISTINCT_MATCHES:
            raise DataError(
                f"Each of the {row_count} rows continues the same row of the previous extend(), as steps of a "
                "vector env do, and would be stored as a one-step episode. Pass them to step_batch() instead."
            )


def _hash_rows(columns: ColumnArrays) -> list[int]:
    rows_by_key = [[rows[index : index + 1].tobytes() for index in range(len(rows))] for rows in columns.values()]
    return list(map(hash, zip(*rows_by_key, strict=True)))
