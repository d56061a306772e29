"""Reads the job's objects without running any of its code.

`getattr`, `isinstance` and iteration can all call the job's properties and methods. These functions
use only the interpreter's own descriptors, and copy a container in one step, since its owner may be
changing it.
"""

from __future__ import annotations

import gc
from _collections import deque  # type: ignore[import-not-found]
from itertools import islice
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

MAX_ITEMS = 4096
_OF_TYPE = vars(type)
_OWN_GETTERS = ("builtins", "_asyncio")


def _about(cls: type, name: str) -> Any:
    return _OF_TYPE[name].__get__(cls)


def is_a(value: object, *names: str) -> bool:
    """Return whether the value's class or a base has one of these names, such as `queue.Queue`."""
    for cls in _about(type(value), "__mro__"):
        module = _about(cls, "__dict__").get("__module__")
        short = _about(cls, "__name__")
        if short in names or (type(module) is str and f"{module}.{short}" in names):
            return True
    return False


def _in_class(value: object, name: str) -> Any:
    for cls in _about(type(value), "__mro__"):
        if (found := _about(cls, "__dict__").get(name)) is not None:
            return found
    return None


def attributes(value: object) -> dict[str, Any]:
    """Return an object's own `__dict__`, or an empty one."""
    getter = _in_class(value, "__dict__")
    if type(getter) is GetSetDescriptorType or type(getter) is MemberDescriptorType:
        # A proxy's getter, written in C, may ask the object behind it.
        plain = _in_class(value, "__wrapped__") is None
        if plain and type(found := getter.__get__(value)) is dict:
            return found
    return {}


def field(value: object, *path: str) -> Any:
    """Follow a path of stored attributes. Return None for one that is missing or a property."""
    for name in path:
        found = _in_class(value, name)
        try:
            if found is None:
                value = object.__getattribute__(value, name)
            elif type(found) is MemberDescriptorType or (
                type(found) is GetSetDescriptorType
                and _about(found.__objclass__, "__module__") in _OWN_GETTERS
            ):
                value = found.__get__(value)
            else:
                value = attributes(value).get(name, found if type(found) is FunctionType else None)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return None
    return value


def stored(value: object, names: set[str]) -> set[str]:
    """Return those of the names under which an object or its class stores something."""
    places = [attributes(value), *(_about(c, "__dict__") for c in _about(type(value), "__mro__"))]
    return {name for place in places for name in place.keys() & names}


def items(container: Any, limit: int = MAX_ITEMS) -> list[Any]:
    """Return the first items of a built-in container or values of a dict. Others have none."""
    cls: Any
    for cls in (dict, list, tuple, set, frozenset, deque):
        if issubclass(type(container), cls):
            try:
                inside = dict.values(container) if cls is dict else cls.__iter__(container)
                return list(islice(inside, limit))
            except RuntimeError:  # Its size has just changed.
                break
    return []


def closure(function: object) -> dict[str, Any]:
    """Return the variables that a function has from the functions around it."""
    if type(function) is not FunctionType:
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: field(cell, "cell_contents") for name, cell in cells}


def unwrap(target: object) -> tuple[FunctionType | None, list[Any]]:
    """Return the function behind a method, partial or callable object, and its bound values."""
    given: list[Any] = []
    for _ in range(6):
        if type(target) is FunctionType:
            return target, [*given, *closure(target).values(), *(target.__defaults__ or ())]
        if is_a(target, "partial"):
            given += items(field(target, "args")) + items(field(target, "keywords"))
            target = field(target, "func")
        elif (owner := field(target, "__self__")) is not None:
            given.append(owner)
            target = field(target, "__func__")
        else:
            given.append(target)
            target = field(target, "__call__")
    return None, given


def local_values(*holders: object) -> list[Any]:
    """Return what finished frames or suspended coroutines refer to, without their namespaces."""
    found = []
    for value in gc.get_referents(*holders):
        if type(value) is not dict or not ("__builtins__" in value or "__import__" in value):
            found.append(field(value, "cell_contents") if type(value) is CellType else value)
    return found


def traceback_frames(error: BaseException) -> list[FrameType]:
    """Return the frames that an exception has passed through, the outermost first."""
    frames: list[FrameType] = []
    entry = field(error, "__traceback__")
    while entry is not None and len(frames) < MAX_ITEMS:
        frames.append(entry.tb_frame)
        entry = entry.tb_next
    return frames
