"""Transforms on tensors. Each case is skipped where its framework is not installed."""

import numpy as np
import pytest

import tfh5rl

BATCH = {
    "observations": np.float32([[[0, 0], [1, 2]]]),
    "actions": np.float32([[[10, 10], [14, 30]]]),
    "rewards": np.float32([[4, 0]]),
    "mask": np.array([[True, False]]),
}
RELATIVE = tfh5rl.RelativeActions("actions", "observations", dimensions=[1], state_index=-1)
CONVERTER_NAMES = {"tensorflow": "constant", "torch": "as_tensor", "jax.numpy": "asarray"}


@pytest.fixture(params=CONVERTER_NAMES)
def to_tensor(request):
    return getattr(pytest.importorskip(request.param), CONVERTER_NAMES[request.param])


@pytest.fixture
def stats():
    episode = {"observations": np.zeros((2, 2)), "actions": [[10.0, 10], [14, 30]], "rewards": [2.0, 4]}
    return tfh5rl.stats(tfh5rl.from_episodes([episode]), ["actions", "rewards"])


def test_transforms_return_tensors(to_tensor, stats):
    batch = {key: to_tensor(values) for key, values in BATCH.items()}
    for transform, invert, key, expected in [
        (stats.normalize, stats.denormalize, "actions", [[[-1, -1], [1, 1]]]),
        (stats.normalize, stats.denormalize, "rewards", [[1, 0]]),
        (RELATIVE, RELATIVE.invert, "actions", [[[10, 8], [14, 28]]]),
    ]:
        result = transform(batch)
        assert (type(result[key]), result[key].dtype) == (type(batch[key]), batch[key].dtype)
        assert np.asarray(result[key]).tolist() == expected
        assert np.asarray(invert(result)[key]).tolist() == BATCH[key].tolist()


def test_tensor_actions_take_a_numpy_state(to_tensor):
    actions = to_tensor(BATCH["actions"])
    result = RELATIVE.invert({"actions": actions, "observations": np.array([[1.0, 2.0]])})["actions"]
    assert (type(result), np.asarray(result).tolist()) == (type(actions), [[[10, 12], [14, 32]]])


def test_torch_keeps_gradients_and_device(stats):
    torch = pytest.importorskip("torch")
    batch = {key: torch.tensor(values) for key, values in BATCH.items()}
    batch["actions"].requires_grad_()
    stats.normalize(RELATIVE(batch))["actions"].sum().backward()
    np.testing.assert_allclose(batch["actions"].grad, [[[0.5, 0.1]] * 2])
    result = stats.normalize(RELATIVE({key: values.to("meta") for key, values in batch.items()}))
    assert {values.device.type for values in result.values()} == {"meta"}


def test_jax_traces_transforms(stats):
    jax = pytest.importorskip("jax")
    result = jax.jit(lambda batch: stats.normalize(RELATIVE(batch)))(BATCH)
    np.testing.assert_allclose(result["actions"], [[[-1, -1.2], [1, 0.8]]], rtol=1e-6)
