"""This package is the front end for Relay's graphs. `tvmsched.relay` is its public face."""

from tvmsched.frontends.relay import inference  # noqa: F401  (it gives expressions their types)
