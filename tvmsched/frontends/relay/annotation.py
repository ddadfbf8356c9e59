"""An annotation says which device computes a value. This module turns annotations into copies."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tvmsched.errors import ModelError
from tvmsched.frontends.relay import expr, inlining
from tvmsched.frontends.relay.expr import MARKERS, Call, Expr, Function, Tuple, TupleGetItem
from tvmsched.runtime import devices
from tvmsched.runtime.devices.base import Device


def on_device(data: Any, device: Any) -> Expr:
    """Put the operator that makes `data` on a device. Use the result, or list it in a Tuple."""
    size = len(data) if isinstance(data, Tuple | expr.TupleCall) else 0
    return expr.call("on_device", [data], {"device": devices.device(device)}, size)


def device_copy(data: Any, src_dev: Any, dst_dev: Any) -> Expr:
    """Copy `data` between devices.

    Operators that are joined to the copy, and not annotated, go to the device on their side.
    """
    return Call(
        "device_copy", [data], {"src": devices.device(src_dev), "dst": devices.device(dst_dev)}
    )


def _makers(*values: Expr) -> Iterator[Call]:
    """Yield the calls that make these values, looking through tuples and `on_device`."""
    stack = list(values)
    while stack:
        node = stack.pop()
        if isinstance(node, TupleGetItem) and isinstance(node.tuple_value, Tuple):
            stack += node.tuple_value.fields[node.index :][:1]
        elif isinstance(node, Call) and node.op != "on_device":
            yield node
        else:
            stack += node.operands


def devices_of(root: Expr) -> dict[Call, Device]:
    """Return the device of each operator for which an annotation, a rewrite or a copy tells one."""
    calls = [node for node in expr.post_order(root) if isinstance(node, Call)]
    annotated: dict[Call, Device] = {}
    for marker in (call for call in calls if call.op == "on_device"):
        for call in _makers(marker):
            device = marker.attrs["device"]
            if annotated.setdefault(call, device) != device:
                raise ModelError(
                    f"{call.op} is annotated for both {annotated[call]} and {device}: keep one"
                )
    found = {call: call.device for call in calls if call.device} | annotated

    neighbours: defaultdict[Call, list[Call]] = defaultdict(list)
    spreading: list[tuple[Call, Device]] = []
    for call in (call for call in calls if call.op != "on_device"):
        for maker in _makers(*call.operands):
            if call.op == "device_copy":
                spreading.append((maker, call.attrs["src"]))
            elif maker.op == "device_copy":
                spreading.append((call, maker.attrs["dst"]))
            else:
                neighbours[call].append(maker)
                neighbours[maker].append(call)
    for call, device in spreading:  # it grows as it goes
        if call not in found:
            found[call] = device
            spreading += [(other, device) for other in neighbours[call]]
    return {call: device for call, device in found.items() if call.op not in MARKERS}


def rewrite_annotated_ops(value: Expr, fallback_device: Any = "cpu") -> Any:
    """Remove the annotations, and put a `device_copy` wherever a value crosses devices.

    Operators with no annotation go to `fallback_device`. Parameters and constants need no copy.
    """
    value, _ = inlining.inlined(expr.checked(value, "it"))
    fallback, found = devices.device(fallback_device), devices_of(value)
    new: dict[Expr, Expr] = {}
    copies: dict[object, Expr] = {}

    def brought(operand: Expr, device: Device) -> Expr:
        if isinstance(operand, Tuple):
            return Tuple([brought(field, device) for field in operand.fields])
        is_item = isinstance(operand, TupleGetItem)
        maker = operand.operands[0] if is_item else operand
        if not isinstance(maker, Call) or maker.device == device:
            return operand
        if isinstance(operand, expr.TupleCall):
            return brought(Tuple([operand[i] for i in range(len(operand))]), device)
        key = maker, getattr(operand, "index", None), device
        return copies.setdefault(key, device_copy(operand, maker.device, device))

    for node in expr.post_order(value):
        operands = [new[each] for each in node.operands]
        if isinstance(node, Call) and node.op in MARKERS:
            new[node] = operands[0]
        elif isinstance(node, Call):
            device = found.get(node, fallback)
            operands = [brought(each, device) for each in operands] if found else operands
            new[node] = made = copy.copy(expr.rebuilt(node, operands))
            made.device = device if found else None
        elif isinstance(node, TupleGetItem):
            (whole,) = operands
            is_written = isinstance(whole, Tuple) and 0 <= node.index < len(whole)
            new[node] = (
                whole.operands[node.index] if is_written else TupleGetItem(whole, node.index)
            )
        elif isinstance(node, Tuple):
            new[node] = Tuple(operands)
        elif isinstance(node, Function):
            new[node] = Function(node.params, operands[-1], node.ret_type)
        else:
            new[node] = node
    return new[value]
