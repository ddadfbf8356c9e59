"""This package runs and stores compiled models. Nothing here imports the compiler."""
