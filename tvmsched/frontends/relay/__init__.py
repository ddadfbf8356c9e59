"""This package holds graphs written as Relay wrote them. `tvmsched.relay` is its public face."""
