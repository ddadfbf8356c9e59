"""The compile engine lives in this package, as it did in Relay."""

from tvmsched.relay.backend import compile_engine

__all__ = ["compile_engine"]
