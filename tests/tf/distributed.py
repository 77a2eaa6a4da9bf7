"""Programs for `test_distribute`. Each needs its own process, since devices are configured only once."""

import json
import os
import sys

import keras
import tensorflow as tf

import tfh5rl


def get_window_ids(batch):
    return batch["actions"][:, 0]


def run_mirrored(path):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy, data = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), tfh5rl.open(path)
    batches = tfh5rl.for_fit(tfh5rl.windows(data, 4, batch_size=-1, indices=range(22)), "observations", "rewards")
    with strategy.scope():
        inputs = tfh5rl.keras_inputs(batches)
        model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(inputs * 0))
        model.compile(keras.optimizers.SGD(0.25), "mse")
    losses = model.fit(batches, epochs=2, shuffle=False, verbose=0).history["loss"]
    distributed = strategy.experimental_distribute_dataset(tfh5rl.windows(data, 4, batch_size=4).map(get_window_ids))
    return {"losses": losses, "window_ids": collect_local_values(strategy, distributed)}


def collect_local_values(strategy, batches):
    parts = (part for batch in batches for part in strategy.experimental_local_results(batch))
    return [value for part in parts for value in part.numpy().tolist()]


def run_worker(path, index, *addresses):
    task = {"type": "worker", "index": int(index)}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    strategy, data = tf.distribute.MultiWorkerMirroredStrategy(), tfh5rl.open(path)
    partitioned = strategy.distribute_datasets_from_function(
        lambda context: tfh5rl.windows(data, 4, batch_size=4, worker=context)
    )
    with strategy.scope():
        weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss((weight - batch["observations"][:, 0, 0]) ** 2)
        weight.assign_sub(0.1 * tf.distribute.get_replica_context().all_reduce("SUM", tape.gradient(loss, weight)))
        return get_window_ids(batch)

    train = tf.function(lambda batch: strategy.run(train_step, (batch,)), reduce_retracing=True)
    report = {
        "epochs": [collect_local_values(strategy, map(train, partitioned)) for _ in range(2)],
        "weight": float(weight.numpy()),
    }
    for name, options in {"seeded": {"seed": 0}, "partitioned": {"worker": (int(index), 2)}, "unseeded": {}}.items():
        try:
            dataset = tfh5rl.windows(data, 4, batch_size=4, **options).map(get_window_ids)
            report[name] = collect_local_values(strategy, strategy.experimental_distribute_dataset(dataset))
        except tf.errors.OpError as error:
            report[name] = str(error)
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None)  # A barrier, so that neither worker exits early.
    return report


if __name__ == "__main__":
    print(json.dumps({"mirrored": run_mirrored, "worker": run_worker}[sys.argv[1]](*sys.argv[2:])))
