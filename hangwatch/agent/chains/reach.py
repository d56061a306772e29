"""Works out which objects a thread, task or child can use, from its arguments and its code.

A queue or an event does not know who should answer it. The one that should is taken to be whoever
can reach it by the names in its code, and also names a method that answers it, such as `put`.

The local variables of the job's running frames are never read. Before Python 3.13, that would leave
a copy of them in the frame, and so keep their tensors alive.
"""

from __future__ import annotations

from types import CodeType, FunctionType

from ..objects import closure, field, items, stored

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Code = tuple[CodeType, dict[str, Any]]  # with its global variables

MAX_OBJECTS = 300
_MAX_DEPTH = 5
_MAX_ITEMS = 64
_PLAIN = {id(cls) for cls in (type(None), bool, int, float, str, bytes, type)}


class Reach:
    """The objects that some code can get at from `values`, and the names that it uses.

    It goes on into the functions that the code names, if `follows` accepts their file.
    """

    def __init__(
        self, codes: list[Code], values: list[Any], follows: Callable[[str], bool]
    ) -> None:
        self.names: set[str] = set()
        self.objects: dict[int, Any] = {}
        self._follows = follows
        self._files = {code.co_filename for code, _ in codes}
        self._tried: dict[int, set[str]] = {}
        found = [*values, *(value for code in codes for value in self._read(*code))]
        for _ in range(_MAX_DEPTH):
            for value in found:
                if id(type(value)) not in _PLAIN and len(self.objects) < MAX_OBJECTS:
                    self.objects[id(value)] = value
            found = [inner for value in self.objects.values() for inner in self._inside(value)]

    def _read(self, code: CodeType, variables: dict[str, Any]) -> list[Any]:
        """Learn the names in some code, and return the global variables among them."""
        self.names.update(code.co_names)
        found = [dict.get(variables, name) for name in code.co_names]
        for inner in code.co_consts:
            if type(inner) is CodeType:
                found += self._read(inner, variables)
        return found

    def _inside(self, value: Any) -> list[Any]:
        """Return what a value leads to, without what was returned for it before."""
        is_new = id(value) not in self._tried
        tried = self._tried.setdefault(id(value), set())
        if type(value) is FunctionType:
            file = value.__code__.co_filename
            if is_new and (file in self._files or self._follows(file)):
                return [*closure(value).values(), *self._read(value.__code__, value.__globals__)]
            return []
        names = stored(value, self.names - tried)
        tried.update(names)
        found = [field(value, name) for name in sorted(names)]
        if is_new and (owner := field(value, "__self__")) is not None:
            # A method that is passed as a callback, such as `queue.put`, is named by its caller.
            name = field(value, "__name__") or field(value, "__func__", "__name__")
            self.names.update([name] if type(name) is str else [])
            found += [owner, field(value, "__func__")]
        return found + (items(value, _MAX_ITEMS) if is_new else [])
