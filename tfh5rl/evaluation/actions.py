"""Converting a model's outputs to actions that match a `Field`."""

import numpy as np

from tfh5rl.spec import Field


def shape_chunk(name: str, output: np.ndarray, field: Field) -> np.ndarray:
    """Return `output`, for the action `name`, as `[B, H, ...]`. H is 1 if it has no time axis."""
    if field.shape is None:
        return output if output.ndim > 2 else output[:, None]
    shapes = _list_score_shapes(field, output.shape[-1]) if _holds_scores(output, field) else [field.shape]
    for axis in (1, 2)[: output.ndim]:
        for shape in shapes:
            if output.shape[axis:] in (shape, (*shape, 1)) or {output.shape[axis:], shape} == {(), (1,)}:
                return output.reshape(len(output), -1, *shape)
    problem = f"The model outputs {output.dtype} of shape {output.shape[1:]} for {name!r}"
    expected = f"scores of a shape in {shapes}, or integers" if shapes != [field.shape] else f"the shape {field.shape}"
    raise ValueError(f"{problem}, which needs {expected}. Change the model's last layer.")


def join_fields(key: str, fields: dict[str, Field]) -> Field:
    """Return the field of the action `key`, which concatenates the env's `fields` along their first axis."""
    shapes = {name: field.shape or (1,) for name, field in fields.items()}
    if len(trailing_shapes := {shape[1:] for shape in shapes.values()}) > 1:
        raise ValueError(f"The action {key!r} concatenates the env's actions, whose shapes {shapes} do not allow it.")
    return Field((sum(shape[0] for shape in shapes.values()), *trailing_shapes.pop()), kind="continuous")


def split_action(values: np.ndarray, fields: dict[str, Field]) -> dict[str, np.ndarray]:
    """Return the parts of `values`, a batch of `join_fields(key, fields)`, by name."""
    parts = np.split(values, np.cumsum([(field.shape or (1,))[0] for field in fields.values()])[:-1], 1)
    return {
        name: part.reshape(len(part), *field.shape or ())
        for (name, field), part in zip(fields.items(), parts, strict=True)
    }


def convert_to_action(values: np.ndarray, field: Field, clip: bool) -> np.ndarray:
    """Return a batch of actions from `values`, one time step of `shape_chunk`. `clip` applies the limits of `field`."""
    if _holds_scores(values, field):
        if values.shape[1:-1] == field.shape:
            indices = values.argmax(-1)
        else:
            parts = np.split(values, np.cumsum(_count_classes(field, 0))[:-1], axis=-1)
            indices = np.stack([part.argmax(-1) for part in parts], -1).reshape(len(values), *field.shape or ())
        values = indices + (0 if field.low is None else field.low)
    elif field.kind != "discrete":
        values = np.rint(values) if field.dtype is not None and field.dtype.kind in "iu" else values
        values = np.clip(values, field.low, field.high) if clip else values
    return values.astype(values.dtype if field.dtype is None else field.dtype)


def _holds_scores(values: np.ndarray, field: Field) -> bool:
    return field.kind == "discrete" and field.shape is not None and values.dtype.kind not in "biu"


def _count_classes(field: Field, default: int) -> np.ndarray:
    has_limits = field.low is not None and field.high is not None
    counts = np.asarray(field.high, int) - np.asarray(field.low, int) + 1 if has_limits else default
    return np.broadcast_to(counts, field.shape or ()).ravel()


def _list_score_shapes(field: Field, last_size: int) -> list[tuple[int, ...]]:
    """Return the shapes of a score per class. One float could be a logit or a probability, so it is none of them."""
    counts = _count_classes(field, max(2, last_size))
    shapes = [(*(field.shape or ()), int(counts[0]))] if (counts == counts[0]).all() else []
    return list(dict.fromkeys([*shapes, (int(counts.sum()),)]))
