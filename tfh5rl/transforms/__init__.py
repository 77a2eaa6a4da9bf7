"""Batch transforms for NumPy arrays and for TensorFlow, JAX and PyTorch tensors."""
