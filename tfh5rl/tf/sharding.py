"""The policy by which `tf.distribute` shards a dataset across workers."""

import tensorflow as tf

from tfh5rl.sampling.options import ResolvedOptions
from tfh5rl.tf.runtime_workarounds import append_shard_guard

_Policy = tf.data.experimental.AutoShardPolicy


def apply_sharding_policy(dataset: tf.data.Dataset, options: ResolvedOptions) -> tf.data.Dataset:
    """Return `dataset` with automatic sharding enabled only if `options` let it send each window to exactly one worker.

    Automatic sharding keeps every n-th slice of what each worker reads. That would shard one worker's partition again,
    and would drop and repeat windows if each worker samples its own order.
    """
    is_random = options.shuffle or options.weights is not None
    if options.worker is not None:
        policy = _Policy.OFF
    elif options.seed is not None or options.indices is not None or not is_random:
        policy = _Policy.DATA
    else:
        policy = _Policy.FILE
        dataset = append_shard_guard(dataset, "to_shard_this_dataset_give_its_tfh5rl_builder_worker_or_a_seed")
    dataset_options = tf.data.Options()
    dataset_options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(dataset_options)
