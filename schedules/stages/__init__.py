"""This package implements classic TE schedules.

A stage only records its calls, so they may come in any order. `bounds` then works out what region
of each tensor is needed where, and `emit` writes the loops. Replaying the calls on `s_tir.Schedule`
would not do: its primitives act at once, and refuse many programs that classic TE took.
"""
