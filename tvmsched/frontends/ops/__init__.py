"""Defines the table of operators that Relay, PyTorch, eager tensors and the builder share."""
