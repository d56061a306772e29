"""Loads the agent into each Python process of a job, then runs any other `sitecustomize`.

The wrapper puts this folder on PYTHONPATH, which hides the environment's own `sitecustomize`. Any
version of Python may import this file, so it uses only syntax that all of them accept.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load_agent():
    # type: () -> None
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import spec_from_file_location

    # Loaded by path, so that nothing else of hangwatch's environment becomes importable.
    folder = os.path.dirname(_HERE)
    spec = spec_from_file_location(
        "_hangwatch_agent", os.path.join(folder, "__init__.py"), submodule_search_locations=[folder]
    )
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
        module.install()


def _run_hidden():
    # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != _HERE]
# An entry that ends in "/." means that PYTHONPATH was empty without hangwatch. A script's
# `PYTHONPATH=$PYTHONPATH:DIR` would then have left an empty entry, which means the working
# directory, so add that. It goes last, because the script may have taken care to avoid it.
_entries = os.environ.get("PYTHONPATH", "").split(":")
if _HERE + "/." in _entries and len(_entries) > 1 and not sys.flags.ignore_environment:
    sys.path.append("")
if (
    "_HANGWATCH_SITE" in os.environ
    and os.environ.get("HANGWATCH_DISABLE", "").strip().lower() in ("", "0", "false", "no", "off")
    and "_hangwatch_agent" not in sys.modules
    and sys.hexversion >= 0x03090000
):
    try:
        _load_agent()
    except Exception as error:
        sys.modules.pop("_hangwatch_agent", None)
        try:
            os.write(2, ("hangwatch: this process runs unwatched: %r\n" % (error,)).encode())
        except OSError:
            pass
_run_hidden()
