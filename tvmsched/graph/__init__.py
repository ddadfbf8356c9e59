"""A graph is a model as Relax operators with their source names. This package also rewrites it."""
