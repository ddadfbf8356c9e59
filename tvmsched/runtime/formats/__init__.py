"""This package reads and writes the files that tvmsched stores. docs/formats.md specifies them."""
