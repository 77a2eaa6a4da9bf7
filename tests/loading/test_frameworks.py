"""NumPy batches in PyTorch and JAX. Each test is skipped where its framework is not installed."""

import importlib.util
import json

import numpy as np
import pytest

import tfh5rl
from tests.demos import list_all_steps, read_anchors
from tests.factories import run_python
from tfh5rl.loading import builders


def require_module(name):
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"{name} is not installed.")


@pytest.mark.parametrize("options", [{}, {"drop_remainder": True}, {"batch_size": 4000}, {"batch_size": -1}], ids=str)
def test_parts_together_have_every_batch_of_an_epoch(reopen, options):
    pipeline = builders.windows(reopen(), 4, **options)
    parts = [builders.build_part_pipeline(pipeline, index, 3) for index in range(3)]
    batches = [batch for part in parts if part for batch in tfh5rl.numpy.Batches(part)]
    anchors, expected = read_anchors(batches), list_all_steps(reopen())
    assert len(batches) == pipeline.batch_count
    assert len(set(anchors)) == len(anchors) == len(expected) - ("drop_remainder" in options) * (len(expected) % 32)


def test_parts_together_follow_weights(plain_path):
    data = tfh5rl.open(plain_path)
    weights = np.where(np.arange(len(data)) < 10, 20, 1)
    pipeline = builders.windows(data, 1, weights=weights, batch_size=1000, seed=0)
    parts = [tfh5rl.numpy.Batches(builders.build_part_pipeline(pipeline, index, 4)) for index in range(4)]
    episodes = np.concatenate([read_anchors(part) for part in parts]) // 1000
    expected = (weights * data.lengths)[:10].sum() / (weights * data.lengths).sum()
    assert (episodes < 10).mean() == pytest.approx(expected, abs=0.03)


@require_module("torch")
@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("forkserver", False)])
def test_data_loader_workers_share_each_epoch(gzip_path, context, persistent):
    code = f"""
        import itertools, json, sys, warnings, tfh5rl
        warnings.simplefilter("ignore")
        data = tfh5rl.open(sys.argv[1])
        batches = tfh5rl.numpy.windows(data, 2, seed=0).map(lambda batch: batch["actions"][:, 0])
        import torch

        def read_loader(batches, count=None):
            options = dict(multiprocessing_context={context!r}, persistent_workers={persistent})
            loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2, **options)
            return [torch.cat(list(itertools.islice(loader, count))).tolist() for _ in range(1 if count else 2)]

        endless = [tfh5rl.numpy.windows(data, 2, seed=0, repeat=True, start=start) for start in (0, 3)]
        endless = [read_loader(each.map(lambda batch: batch["actions"][:, 0]), 6)[0] for each in endless]
        print(json.dumps([*read_loader(batches), *endless]))
        """
    first, second, from_start, resumed = json.loads(run_python(code, gzip_path, timeout=300))
    assert sorted(first) == sorted(second) == list_all_steps(tfh5rl.open(gzip_path))
    assert first != second
    assert resumed[: 3 * 32] == from_start[3 * 32 :]


@require_module("jax")
def test_jax_device_put_keeps_values_of_retained_batches(plain_path):
    code = """
        import sys, jax, numpy as np, tfh5rl
        data = tfh5rl.open(sys.argv[1])
        on_device = [jax.device_put(batch) for batch in tfh5rl.numpy.windows(data, 8, seed=0)]
        pairs = zip(on_device, tfh5rl.numpy.windows(data, 8, seed=0), strict=True)
        print(all(np.array_equal(actual[key], batch[key]) for actual, batch in pairs for key in batch))
        """
    assert run_python(code, plain_path) == "True\n"
