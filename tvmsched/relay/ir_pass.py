"""This module offers the passes, under Relay's name for them."""

from tvmsched.frontends.relay.analysis import alpha_equal, free_vars
from tvmsched.frontends.relay.annotation import rewrite_annotated_ops
from tvmsched.frontends.relay.inference import infer_type

__all__ = ["alpha_equal", "free_vars", "infer_type", "rewrite_annotated_ops"]
