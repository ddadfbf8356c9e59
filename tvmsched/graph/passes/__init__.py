"""Each file here is one rewrite of a graph, as a function from a value to a value."""
