"""This package runs a plan on its devices, over memory that is laid out ahead of the call."""
