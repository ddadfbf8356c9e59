"""Operators in index notation, as in Tensor Comprehensions."""
