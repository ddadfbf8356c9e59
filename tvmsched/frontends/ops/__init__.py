"""Relay, PyTorch, eager tensors and the builder share this table of operators."""
