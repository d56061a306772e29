"""Keeps `torch.compile` from compiling the agent's functions.

Dynamo meets a hook in two ways. It may trace into the hook from a function that it compiles, and
`safety.compiler` tells the hook so. Or it may be offered the hook's own frame, when compiled code
calls the hook after a graph break. It skips that frame if the code is marked.
"""

from __future__ import annotations

import sys

from ..safety import compiler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

_PACKAGE = __name__.rsplit(".", 2)[0]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from _nested(constant)


def _agent_code() -> Iterator[CodeType]:
    """Yield the code of every function and method in the agent's loaded modules."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE):
            for value in list(vars(module).values()):
                if isinstance(value, (type, type(_nested))) and value.__module__ == name:
                    for member in vars(value).values() if isinstance(value, type) else [value]:
                        function = getattr(member, "fget", getattr(member, "__func__", member))
                        if hasattr(function, "__code__"):
                            yield from _nested(function.__code__)


def skip_agent() -> None:
    """Tell Dynamo to skip the agent's loaded functions. The functions they wrap still compile."""
    torch: Any = sys.modules["torch"]
    compiler.is_tracing = torch.compiler.is_dynamo_compiling
    frames = torch._C._dynamo.eval_frame
    for code in _agent_code():
        if hasattr(frames, "set_code_exec_strategy"):  # torch 2.7 and later
            action = frames._FrameAction
            strategy = frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
            frames.set_code_exec_strategy(code, strategy)
        else:
            frames.skip_code(code)
