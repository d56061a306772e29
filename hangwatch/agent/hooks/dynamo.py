"""Keeps `torch.compile` from compiling the agent's functions.

Dynamo meets a hook in two ways. It may trace into the hook from a function that it compiles, and
`safety.compiler` tells the hook so. Or it may be offered the hook's own frame, when compiled code
calls the hook after a graph break. It skips that frame if the code is marked.
"""

from __future__ import annotations

import sys

from ..safety import PACKAGE, compiler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType, ModuleType
    from typing import Any


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from _nested(constant)


def _code_of(module: ModuleType) -> Iterator[CodeType]:
    """Yield the code of every function and method that a module defines."""
    for value in list(vars(module).values()):
        if isinstance(value, (type, type(_nested))) and value.__module__ == module.__name__:
            for member in vars(value).values() if isinstance(value, type) else [value]:
                function = getattr(member, "fget", getattr(member, "__func__", member))
                if hasattr(function, "__code__"):
                    yield from _nested(function.__code__)


def _skip(module: ModuleType) -> None:
    """Tell Dynamo to skip a module's functions. The functions that they wrap still compile."""
    frames: Any = sys.modules["torch"]._C._dynamo.eval_frame
    for code in _code_of(module):
        if hasattr(frames, "set_code_exec_strategy"):  # torch 2.7 and later
            action = frames._FrameAction
            strategy = frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
            frames.set_code_exec_strategy(code, strategy)
        else:
            frames.skip_code(code)


def hide_agent(torch_compiler: Any) -> None:
    """Hide the agent's modules from Dynamo, both those that are loaded and those that will be."""
    compiler.is_tracing, compiler.skip = torch_compiler.is_dynamo_compiling, _skip
    for name, module in list(sys.modules.items()):
        if name == PACKAGE or name.startswith(PACKAGE + "."):
            _skip(module)
