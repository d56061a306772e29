"""Runs the checks side by side, since some wait long for an answer, and gives a line for each."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from hangwatch.doctor import machine, python
from hangwatch.doctor.check import Check
from hangwatch.model.settings import Settings
from hangwatch.runtime import words
from hangwatch.runtime.errors import HangwatchError
from hangwatch.schedulers import CLUSTER_SCHEDULERS

_OF_MACHINE: dict[str, Callable[[], Check]] = {
    "ptrace": machine.ptrace,
    "NVML": machine.nvml,
    "key": machine.key,
    **{one.title: partial(machine.scheduler, one) for one in CLUSTER_SCHEDULERS},
    "room": machine.room,
}


def checks(given: str | None, load: Callable[[], Settings]) -> Iterator[tuple[str, Check]]:
    with ThreadPoolExecutor(len(_OF_MACHINE)) as pool:
        pending = {name: pool.submit(check) for name, check in _OF_MACHINE.items()}
        yield "settings", _settings(load)
        yield from zip(("injection", "torch"), python.check(given), strict=True)
        yield from ((name, future.result()) for name, future in pending.items())


def line(name: str, check: Check) -> str:
    return words.plain(f"{check.level:8} {name:10} {check.text}")


def _settings(load: Callable[[], Settings]) -> Check:
    try:
        chosen = load()
    except HangwatchError as error:
        return Check("broken", str(error))
    # By name alone: a webhook's URL is a secret.
    changed = [n for n in chosen.__struct_fields__ if getattr(chosen, n) != getattr(Settings(), n)]
    return Check("ok", f"valid: {', '.join(changed)}" if changed else "all at their defaults")
