"""Helpers that keep the agent's errors, frames and file descriptors from affecting the job."""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PACKAGE = __name__.rpartition(".")[0]  # the name under which the agent was loaded
thread_ident = _thread.get_ident  # Bound now, since gevent replaces it with a greenlet's number.
_warned: set[str] = set()


class _Compiler:
    """What the agent knows of Dynamo, which traces into whatever a compiled function calls.

    While it is being traced, a hook must do nothing but call what it wraps. Anything else would
    break the job's graph. `hooks.dynamo` fills this in once torch is imported.
    """

    def __init__(self) -> None:
        self.is_tracing: Callable[[], bool] = bool  # bool() is false.
        self.skip: Callable[[Any], None] | None = None  # It hides a module's frames from Dynamo.
        # Compiled code sets this in place of counting a step. Dynamo can replay such an assignment.
        self.stepped = False


compiler = _Compiler()


def warn(message: str, topic: str = "fault") -> None:
    """Print one line to stderr, at most once for each topic, and without blocking.

    Nothing is printed if the process started without stderr, since descriptor 2 may then be one of
    the job's files.
    """
    if topic not in _warned and sys.__stderr__ is not None:
        _warned.add(topic)
        try:
            import select

            if select.select([], [2], [], 0)[1]:  # Writing to a full pipe would block.
                os.write(2, f"hangwatch: {message[:900]}\n".encode(errors="backslashreplace"))
        except (ImportError, OSError):
            pass


class StandardStreamsReserved:
    """A context in which no new file can get descriptor 0, 1 or 2.

    If the job has closed a standard stream, the agent's file would take its number, and the job's
    output would go into that file.
    """

    def __enter__(self) -> None:
        self._held = [os.open(os.devnull, os.O_RDONLY)]
        while self._held[-1] < 2:
            self._held.append(os.open(os.devnull, os.O_RDONLY))

    def __exit__(self, *error: object) -> None:
        for descriptor in self._held:
            os.close(descriptor)


def note_fault(error: Exception) -> None:
    """Warn about an exception that was caught in the agent.

    The job's signal handler or debugger can raise while the agent's code is running. Such an
    exception belongs to the job, so it is raised again.
    """
    if type(error).__name__ == "BdbQuit":
        raise error
    entry = error.__traceback__
    while entry is not None:
        if _is_signal_handler(entry.tb_frame.f_code):
            raise error
        entry = entry.tb_next
    warn(f"process {os.getpid()} runs on, but is not fully watched: {error!r}")


def _is_signal_handler(code: object) -> bool:
    import _signal  # type: ignore[import-not-found]

    for number in range(1, _signal.NSIG):
        handler = _signal.getsignal(number)
        if getattr(getattr(handler, "func", handler), "__code__", None) is code:
            return True
    return False


def attempt(function: Callable[..., object], *args: object) -> None:
    """Call a function of the agent, and turn any error in it into a warning."""
    try:
        function(*args)
    except Exception as error:
        note_fault(error)


def hide_frame(error: BaseException) -> None:
    """Remove the catching frame from a traceback, so that a bare `raise` leaves no trace of it."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


def module_attribute(module_name: str, name: str) -> Any:
    """Return an attribute of an imported module, or None if either is missing.

    It reads `__dict__`, because an ordinary lookup makes a lazy module import more of itself.
    """
    return getattr(sys.modules.get(module_name), "__dict__", {}).get(name)


def copy_metadata(wrapper: Any, original: Any) -> Any:
    """Make `wrapper` look like `original`, as `functools.wraps` does, without that import."""
    annotations = "__annotate__" if sys.version_info >= (3, 14) else "__annotations__"
    for name in ("__module__", "__name__", "__qualname__", "__doc__", annotations):
        if hasattr(original, name):
            setattr(wrapper, name, getattr(original, name))
    wrapper.__dict__.update(getattr(original, "__dict__", {}), __wrapped__=original)
    return wrapper


def observe(
    owner: Any,
    name: str,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
    failed: Callable[[], object] | None = None,
) -> None:
    """Wrap `owner.name` so that it calls observers, and otherwise behaves as before.

    `before` and `after` get the call's arguments. If the call raises, `failed` runs instead of
    `after`. An error in an observer becomes a warning. If `owner` has no such attribute, nothing is
    done. The observers miss a call that `torch.compile` has made part of a graph.
    """
    original = getattr(owner, name, None)
    if original is None:
        return

    # Bound here, because module globals are cleared while the interpreter shuts down.
    finalizing, dynamo = sys.is_finalizing, compiler

    def observed(*args: Any, **kwargs: Any) -> Any:
        if dynamo.is_tracing():
            return original(*args, **kwargs)
        if before is not None:
            try:
                before(*args, **kwargs)
            except Exception as error:
                if not finalizing():
                    note_fault(error)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if failed is not None:
                attempt(failed)
            hide_frame(error)
            raise
        if after is not None:
            try:
                after(*args, **kwargs)
            except Exception as error:
                if not finalizing():
                    note_fault(error)
        return result

    setattr(owner, name, copy_metadata(observed, original))
