"""This package reads operators written in index notation, as in Tensor Comprehensions."""
