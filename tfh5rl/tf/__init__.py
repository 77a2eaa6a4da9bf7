"""The modules that import TensorFlow or Keras."""
