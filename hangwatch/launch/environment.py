"""Chooses the variables that `hangwatch env` prints."""

import os
import sys
from collections.abc import Mapping

from hangwatch.agent import discovery, layout, leftovers
from hangwatch.runtime import settings
from hangwatch.runtime.stderr import say

_PATHS = ("out", "config")  # Jobs start in other folders, so these are made absolute.
_SECRETS = ("notify_command", "notify_url")


def variables(flags: Mapping[str, object]) -> dict[str, str]:
    """Return the variables after which every job is watched, with these flags as its settings.

    They describe only this installation, so any number of users and jobs can share them.
    """
    settings.load(flags, {}, default_files=False)  # This refuses a bad flag.
    found = {layout.INTERPRETER_VARIABLE: sys.executable}
    own = leftovers.without_ours(os.environ)
    for name in discovery.INTERPRETER_VARIABLES:
        if own.get(name):
            found[f"{layout.INTERPRETER_VARIABLE}_{name}"] = own[name]
    # The tasks of a job with the prefix keep its agent, which may be of another version.
    job = os.environ.get(layout.JOB_VARIABLE)
    if not job or discovery.is_foreign(discovery.JobLocation(job)):
        found[layout.SITE_VARIABLE] = discovery.SITE_DIR
        found["PYTHONPATH"] = discovery.with_agent(own.get("PYTHONPATH", ""))
    return found | _settings(flags)


def _settings(flags: Mapping[str, object]) -> dict[str, str]:
    found = {}
    for key, value in flags.items():
        name = f"HANGWATCH_{key.upper()}"
        if value is None or value == ():
            continue
        if key in _SECRETS:
            flag = f"--{key.replace('_', '-')}"
            say(f"{flag} may hold a secret, so it is not printed; set {name} yourself")
        elif key == "timeout":
            limits = settings.load({key: value}, {}, default_files=False).timeout
            found[name] = ",".join(f"{phase}={limit}" for phase, limit in limits.items())
        elif key in _PATHS:
            found[name] = os.path.abspath(os.path.expanduser(str(value)))
        else:
            found[name] = str(value)
    return found
