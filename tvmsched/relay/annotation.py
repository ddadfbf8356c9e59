"""An annotation puts an operator on a device."""

from tvmsched.frontends.relay.annotation import on_device

__all__ = ["on_device"]
