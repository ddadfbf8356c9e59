"""This package writes PyTorch's ATen operators, and graphs of them, in the table's operators."""
