"""In the ONNX front end, `reader` checks a file without TVM and `importer` makes it a Graph."""
