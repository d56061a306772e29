"""The flags that set settings, shared by `hangwatch` itself and `hangwatch run`."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from hangwatch.model.settings import ACTIONS, COLLECTIVES, ON_OFF, SHELL_HOOKS, Settings
from hangwatch.runtime import settings

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def a_path(kind: str) -> _Completer:
    """Return a completer that lets the shell offer paths. `kind` is "file" or "dir"."""
    return lambda context, parameter, begun: [CompletionItem(begun, type=kind)]


def _one_of(choices: tuple[str, ...]) -> _Completer:
    """Return a completer that offers the choices.

    click's own Choice would also check the value, but with another error than a bad variable gets.
    """
    return lambda context, parameter, begun: [
        CompletionItem(choice) for choice in choices if choice.startswith(begun)
    ]


_OPTIONS = (
    click.option(
        "--out",
        metavar="DIR",
        shell_complete=a_path("dir"),
        help="Where incidents go.  [default: hangwatch-logs/JOB]",
    ),
    click.option(
        "--logs",
        metavar="DIR",
        shell_complete=a_path("dir"),
        help="Where each job without --out gets a folder.  [default: hangwatch-logs]",
    ),
    click.option("--report-group", metavar="GROUP", help="Let this Unix group read the reports."),
    click.option(
        "--timeout",
        metavar="[PHASE=]DURATION",
        multiple=True,
        help="90, 90s, 10m, 1h30m, auto or off; may be repeated. The phases are startup, data, "
        "train, eval, checkpoint and shutdown.  [default: auto]",
    ),
    click.option(
        "--on-hang",
        metavar="|".join(ACTIONS),
        shell_complete=_one_of(ACTIONS),
        help="What to do.  [default: report]",
    ),
    click.option("--max-restarts", metavar="N", help="For restart and requeue.  [default: 3]"),
    click.option(
        "--notify-command", metavar="COMMAND", help="Gets each incident as JSON on its stdin."
    ),
    click.option(
        "--notify-url",
        metavar="URL",
        help="A Slack-style webhook. Other users can read a command line, so prefer "
        "HANGWATCH_NOTIFY_URL.",
    ),
    click.option(
        "--coordinator",
        metavar="HOST[:PORT]",
        help="The head node as the others reach it.  [default: from the launcher]",
    ),
    click.option(
        "--shell-hooks",
        metavar="|".join(SHELL_HOOKS),
        shell_complete=_one_of(SHELL_HOOKS),
        help="Keep the agent on PYTHONPATH through srun and bash scripts.  [default: auto]",
    ),
    click.option(
        "--collectives",
        metavar="|".join(COLLECTIVES),
        shell_complete=_one_of(COLLECTIVES),
        help="Record calls with a hook in torch, or rely on Flight Recorder.  [default: auto]",
    ),
    click.option(
        "--gpu-timing",
        metavar="|".join(ON_OFF),
        shell_complete=_one_of(ON_OFF),
        help="Have torch mark when each NCCL call starts, which tells a stuck or slow GPU from "
        "the others.  [default: off]",
    ),
    click.option(
        "--metrics",
        metavar="[HOST:]PORT",
        help="Serve Prometheus metrics, on loopback unless a host is given.",
    ),
    click.option(
        "--history",
        metavar="DIR|off",
        shell_complete=a_path("dir"),
        help="Where jobs leave their records.  [default: ~/.local/state/hangwatch]",
    ),
    click.option(
        "--termination-log",
        metavar="FILE",
        help="The pod's terminationMessagePath.  [default: /dev/termination-log]",
    ),
    click.option("--quiet", is_flag=True, default=None, help="Drop the closing summary."),
    click.option(
        "--debug",
        is_flag=True,
        default=None,
        help="Log what hangwatch decides, and why, to debug-*.log in the job's folder.",
    ),
    click.option(
        "--config", metavar="FILE", shell_complete=a_path("file"), help="A TOML file of settings."
    ),
)


def settings_options(function: _Function) -> _Function:
    """Add the flag of every setting to a command."""
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def given_flags(context: click.Context, flags: dict[str, Any]) -> dict[str, Any]:
    """Merge a subcommand's `flags` with those given before its name."""
    merged = dict(context.find_root().params)
    for key, value in flags.items():
        if value is not None:
            merged[key] = merged[key] + value if isinstance(value, tuple) else value
    return merged


def chosen_settings(context: click.Context, flags: dict[str, Any]) -> Settings:
    """Load the settings, given a subcommand's `flags`."""
    return settings.load(given_flags(context, flags), os.environ)
