"""This package turns scheduled kernels into machine code, and keeps the disk cache."""
