"""This package says how to compute: it turns tensor expressions into loops for a target.

Importing the package does not import TVM, so that the runtime can read `hardware` cheaply.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from schedules.defaults import default

__all__ = ["default"]


def __getattr__(name: str) -> Any:
    if name != "default":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from schedules.defaults import default

    return default
