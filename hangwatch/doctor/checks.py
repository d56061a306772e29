"""Runs the checks of whether hangwatch can watch a job on this machine."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from hangwatch.doctor import CheckResult, machine, python
from hangwatch.model.settings import Settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.schedulers import CLUSTER_SCHEDULERS

_MACHINE_CHECKS: dict[str, Callable[[], CheckResult]] = {
    "ptrace": machine.ptrace,
    "NVML": machine.nvml,
    "key": machine.key,
    **{one.title: partial(machine.scheduler, one) for one in CLUSTER_SCHEDULERS},
    "room": machine.room,
}


def run_checks(
    given: str | None, load: Callable[[], Settings]
) -> Iterator[tuple[str, CheckResult]]:
    """Yield the name and the result of each check.

    `given` is the Python to check, if the user has named one, and `load` reads the settings. The
    checks run in parallel, since some wait a long time for an answer.
    """
    with ThreadPoolExecutor(len(_MACHINE_CHECKS)) as pool:
        pending = {name: pool.submit(check) for name, check in _MACHINE_CHECKS.items()}
        yield "settings", _settings(load)
        yield from zip(("injection", "torch"), python.check(given), strict=True)
        yield from ((name, future.result()) for name, future in pending.items())


def _settings(load: Callable[[], Settings]) -> CheckResult:
    try:
        chosen = load()
    except HangwatchError as error:
        return CheckResult("broken", str(error))
    # Only the names are shown, because a webhook's URL is a secret.
    changed = [n for n in chosen.__struct_fields__ if getattr(chosen, n) != getattr(Settings(), n)]
    return CheckResult("ok", f"valid: {', '.join(changed)}" if changed else "all at their defaults")
