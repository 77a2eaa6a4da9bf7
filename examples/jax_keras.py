"""Behaviour cloning with Keras on JAX. TensorFlow is never imported.

python examples/jax_keras.py PATH [--x observations] [--y actions]
"""

import argparse
import os

os.environ["KERAS_BACKEND"] = "jax"

import keras

import tfh5rl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("path")
parser.add_argument("--x", default="observations")
parser.add_argument("--y", default="actions")
arguments = parser.parse_args()

data, x, y = tfh5rl.open(arguments.path), arguments.x, arguments.y
batches = tfh5rl.numpy.windows(data, 1, keys=[x, y], batch_size=64, repeat=True, seed=0)
pairs = ((batch[x][:, 0], batch[y][:, 0]) for batch in batches)

model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(*data.spec[y].shape)])
model.compile("adam", "mse")
model.fit(pairs, epochs=5, steps_per_epoch=int(data.lengths.sum()) // 64, shuffle=False, verbose=2)
