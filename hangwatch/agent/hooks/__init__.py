"""Installs the hooks through which the agent observes Python and the job's frameworks.

This module has the hooks that every process gets: on imports, and on the ways in which a script or
a thread can end. They share one module because each import adds to every process's start-up time.

A framework's hooks are named in its row of `frameworks.FRAMEWORKS`. Each is loaded and run just
after the job imports the module that it patches. So the agent never imports a framework itself,
and a process pays only for the frameworks that it uses.
"""

from __future__ import annotations

import _sitebuiltins
import os
import sys

from .. import discovery, identity, process
from ..frameworks import FRAMEWORKS
from ..safety import PACKAGE, attempt, compiler, copy_metadata, hide_frame, observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Hook = Callable[[Any], None]


def install() -> None:
    """Hook the interpreter, and arrange for each framework to be hooked when it is imported."""
    _watch_exits()
    observe(os._Environ, "setdefault", _default_given)
    program = identity.program()
    hooks: dict[str, Hook] = {
        "threading": _watch_threads,
        "concurrent.futures._base": _watch_futures,
        "multiprocessing.process": _watch_children,
        "multiprocess.process": _watch_children,
        "traceback": lambda module: observe(module, "print_exc", _printing_error),
    }
    for row in FRAMEWORKS:
        if program in row.program_hooks:
            attempt(_load(*row.program_hooks[program]))
        for name, (module, function) in row.hooks.items():
            hooks[name] = _lazy(module, function)
        if row.steps:
            hooks[row.name] = _publishing(hooks.get(row.name))
    sys.meta_path.insert(0, _HookingFinder(hooks))
    for name, hook in hooks.items():
        if name in sys.modules:
            attempt(hook, sys.modules[name])


def _load(module: str, function: str) -> Any:
    """Import a module of this package, and return one of its functions."""
    return getattr(__import__(module, globals(), None, [function], 1), function)


def _lazy(module: str, function: str) -> Hook:
    """Return a hook that imports its own module only when it runs."""

    def hook(target: Any) -> None:
        # Creating the tracker imports modules, which must not happen in the middle of a job's call.
        process.get_tracker()
        _load(module, function)(target)

    return hook


def _publishing(hook: Hook | None) -> Hook:
    """Extend a framework's hook, so that a child tells the relay what it trains on."""

    def extended(module: Any) -> None:
        if process.rank is None and process.endpoint is not None:
            process.endpoint.publish()
        if hook is not None:
            hook(module)

    return extended


def _default_given(environ: Any, key: object = None, value: object = None) -> None:
    """Let `os.environ.setdefault` set PYTHONPATH if only the agent's folder is on it."""
    if key == "PYTHONPATH" and isinstance(value, str) and environ.get(key) == discovery.SOLE_ENTRY:
        environ[key] = discovery.with_agent(value)


class _HookingLoader:
    """Wraps a module's loader to run a hook after it, and leaves the real loader on the module."""

    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            hide_frame(error)
            raise
        attempt(self._hook, module)


class _HookingFinder:
    """An entry of `sys.meta_path` that gives each hooked module a `_HookingLoader`."""

    def __init__(self, hooks: dict[str, Hook]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        hook = compiler.skip if name.startswith(PACKAGE + ".") else self._hooks.get(name)
        if hook is None:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = (
                finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            )
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _HookingLoader(spec.loader, hook)
                return spec
        return None


class _ExitFunction:
    """Replaces `sys.exit` or `os._exit`, and records each call before passing it on.

    It is an object because, like the built-in and unlike a Python function, it must not become a
    method when a class stores it. It is pickled by name, so it can be loaded without the agent.
    """

    def __init__(self, how: str, original: Any) -> None:
        copy_metadata(self, original)
        self._how, self._original = how, original

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if not compiler.is_tracing():
            attempt(_exit_called, self._how, args[0] if args else kwargs.get("status"))
        try:
            self._original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        module, _, name = self._how.partition(".")
        return __import__("pkgutil").resolve_name, (f"{module}:{name}",)


def _exit_called(how: str, code: object) -> None:
    if process.rank is not None:
        process.rank.exits.exit_called(how, code, sys._getframe())


def _watch_exits() -> None:
    """Hook `sys.exit`, `os._exit`, and the built-in `exit` and `quit`."""
    sys.exit = _ExitFunction("sys.exit", sys.exit)  # type: ignore[assignment]
    os._exit = _ExitFunction("os._exit", os._exit)  # type: ignore[assignment]
    observe(_sitebuiltins.Quitter, "__call__", lambda _, code=None: _exit_called("exit", code))


def _script_over() -> None:
    if process.rank is not None:
        process.rank.exits.script_over()


def _noting(function: str) -> Callable[..., None]:
    """Return an observer that calls a function of `origins`.

    The observer itself must not import: it runs in a new thread, whose parent waits for it and may
    hold the import lock.
    """
    from .. import origins

    noted = getattr(origins, function)

    def note(*args: Any, **kwargs: Any) -> None:
        if process.endpoint is not None:
            noted(*args, **kwargs)

    return note


def _watch_threads(threading: Any) -> None:
    """Hook the end of the script, and the start and the uncaught exceptions of threads."""
    note_death = _noting("thread_died")

    def died(args: Any) -> None:
        if isinstance(args.exc_value, Exception):
            note_death(args.thread, args.exc_value)
            if process.rank is not None:
                name = str(getattr(args.thread, "name", "?"))
                process.rank.exits.thread_died(name, args.exc_value)

    # The interpreter calls this as soon as the script is over, before it joins any thread.
    observe(threading, "_shutdown", _script_over)
    is_default = threading.excepthook is getattr(threading, "__excepthook__", None)
    observe(threading, "excepthook", died)
    if is_default:  # Libraries compare the two, to learn whether the job has a hook of its own.
        threading.__excepthook__ = threading.excepthook
    # A new thread calls this before it runs, so the hook is in none of the job's stacks.
    observe(threading.Thread, "_set_native_id", _noting("starts"))


def _watch_futures(futures: Any) -> None:
    observe(futures.Future, "set_exception", _noting("future_failed"))


def _printing_error(*args: Any, **kwargs: Any) -> None:
    """Save the exception that ends a child of `multiprocessing`, which `_bootstrap` prints."""
    _, error, entry = sys.exc_info()
    if (
        error is not None
        and entry
        and entry.tb_frame.f_code.co_name == "_bootstrap"
        and process.run_dir
    ):
        from .. import child_errors

        child_errors.save(process.run_dir, error)


def _watch_children(module: Any) -> None:
    observe(module.BaseProcess, "start", _noting("starts"), _noting("child_started"))
