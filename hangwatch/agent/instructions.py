"""Tells from a frame's current instruction what it calls, and whether that waits for the GPU.

A method such as `Tensor.item` has no frame of its own. The line does not tell either, since
`(a @ b).sum().item()` also stands on that line while the CPU multiplies.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType, FrameType
    from typing import Any

# On a CPU tensor each of these is quick, or else touches new memory all the while.
_WAITS = frozenset(
    (
        *("item", "tolist", "cpu", "cuda", "to", "copy_", "nonzero", "masked_select"),
        *("synchronize", "_cuda_synchronize", "_accelerator_synchronizeDevice"),
    )
)
_CONVERSIONS = frozenset(("bool", "int", "float"))
# For each instruction that calls, how many values lie on the stack beside the arguments.
_CALLS = {
    **dict.fromkeys(("CALL", "PRECALL", "CALL_METHOD", "CALL_FUNCTION"), 0),
    **dict.fromkeys(("CALL_KW", "CALL_FUNCTION_KW"), 1),
}
_PREPARATIONS = ("CACHE", "EXTENDED_ARG", "KW_NAMES")
# These keep a flag in the lowest bit of their argument, from the given version of Python on.
_FLAGGED_SINCE = {"LOAD_GLOBAL": (3, 11), "LOAD_ATTR": (3, 12)}
_LOADS = ("LOAD_METHOD", "LOAD_NAME", *_FLAGGED_SINCE)
_AS_BOOL = 16  # The flag of a comparison that also tests its result.
_MAX_LOOKBACK = 512  # bytes


def synchronises(frame: FrameType) -> bool:
    """Return whether the frame is calling a method that waits for the GPU."""
    return current_call(frame) in _WAITS


def converts(frame: FrameType) -> bool:
    """Return whether the frame is making a number or a truth value, as in `if loss > 0`.

    That is common in any code, but takes long only with a tensor on a GPU.
    """
    return current_call(frame) in _CONVERSIONS


def current_call(frame: FrameType) -> str | None:
    """Return the name by which the frame is calling a function, or None if that is unclear.

    A test of truth counts as a call of `bool`.
    """
    opcode = sys.modules.get("opcode")  # The agent's thread must not import, and torch has.
    if opcode is None or not hasattr(opcode, "stack_effect"):
        return None
    code, offset = frame.f_code, frame.f_lasti
    if offset < 0:
        return None
    earlier = _backwards(opcode, code, offset)
    name, number, argument = next(earlier)
    if _tests_truth(name, argument):
        return "bool"
    if name not in _CALLS:
        return None
    values = argument + _CALLS[name]
    if name == "CALL" and "PRECALL" in opcode.opmap:
        next(earlier)  # In Python 3.11 a call takes two instructions.
    for name, number, argument in earlier:
        if "JUMP" in name:
            return None
        if values > 0:
            takes_argument = number in getattr(opcode, "hasarg", range(opcode.HAVE_ARGUMENT, 256))
            values -= opcode.stack_effect(number, argument if takes_argument else None)
        elif name in _LOADS:
            flagged = sys.version_info >= _FLAGGED_SINCE.get(name, (4,))
            return code.co_names[argument >> flagged]
        elif name != "PUSH_NULL":
            return None
    return None


def _tests_truth(name: str, argument: int) -> bool:
    if name == "COMPARE_OP":
        return sys.version_info >= (3, 13) and bool(argument & _AS_BOOL)
    return name in ("TO_BOOL", "UNARY_NOT") or "_IF_TRUE" in name or "_IF_FALSE" in name


def _backwards(opcode: Any, code: CodeType, offset: int) -> Iterator[tuple[str, int, int]]:
    """Yield the name, number and argument of the instruction at `offset`, and of earlier ones."""
    data = code.co_code
    while opcode.opname[data[offset]] == "CACHE":
        offset -= 2
    for at in range(offset, max(-1, offset - _MAX_LOOKBACK), -2):
        name = opcode.opname[data[at]]
        if at == offset or name not in _PREPARATIONS:
            extended = at and data[at - 2] == opcode.EXTENDED_ARG
            yield name, data[at], data[at + 1] | (data[at - 1] << 8 if extended else 0)
