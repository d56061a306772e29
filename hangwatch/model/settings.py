"""The user's settings as plain data. `runtime/settings.py` reads and checks them."""

from typing import Literal

from msgspec import Struct

Timeout = float | Literal["auto", "off"]

ACTIONS = ("report", "kill", "kill-ranks", "restart", "requeue")
SHELL_HOOKS = ("auto", "on", "off")
COLLECTIVES = ("auto", "hook", "recorder")
ON_OFF = ("on", "off")
DEFAULT_LOGS = "hangwatch-logs"
MAX_RESTARTS = 1000
EVERY_PHASE = "default"  # the key of the timeout for phases that have none of their own


class Settings(Struct, frozen=True):
    """One field for each setting.

    Queued batch scripts hold this struct as JSON, so a field keeps its name and has a default.
    """

    out: str | None = None
    timeout: dict[str, Timeout] = {}
    on_hang: str = "report"
    max_restarts: int = 3
    notify_command: str | None = None
    notify_url: str | None = None
    coordinator: tuple[str, int | None] | None = None
    shell_hooks: str = "auto"
    collectives: str = "auto"
    quiet: bool = False
    metrics: tuple[str, int] | None = None
    debug: bool = False
    gpu_timing: bool = False
    logs: str = DEFAULT_LOGS
    report_group: str | None = None
    history: str | None = None  # a folder, "off", or None for the user's state folder
    termination_log: str | None = None

    def timeout_for(self, phase: str) -> Timeout:
        return self.timeout.get(phase, self.timeout.get(EVERY_PHASE, "auto"))
