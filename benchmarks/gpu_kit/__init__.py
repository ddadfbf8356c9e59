"""The GPU kit checks and times tvmsched on a machine that has an NVIDIA GPU but no TVM.

`make` compiles each entry of `cases` into a folder. On the other machine `check` unpacks it, and
`supervisor` gives each case a process, in which one of `checks` fills in a record for `report`.
"""
