"""The `hangwatch` command, and the subcommands that start a job.

Each subcommand imports its implementation only when it runs, so that a job starts quickly.
"""

# ruff: noqa: E402
from hangwatch.runtime.search_path import put_job_last

put_job_last()  # This must come before any other import.

import os
import shlex
import signal
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from hangwatch import __version__
from hangwatch.agent.discovery import is_disabled
from hangwatch.cli import history, live, reports, trial, unwatched
from hangwatch.cli.options import a_path, chosen_settings, given_flags, settings_options
from hangwatch.model.settings import Settings
from hangwatch.runtime import logs, words
from hangwatch.runtime.errors import EXIT_OWN_ERROR, HangwatchError
from hangwatch.runtime.exiting import exit_with

LAUNCHERS = {
    "torchrun": "train.py",
    "deepspeed": "train.py",
    "sbatch": "job.sh",
    "srun": "python train.py",
}


class _Prefix(click.Command):
    """A launcher used as a subcommand. It gets every later argument, even --help and --."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args
        return args

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


class _Commands(click.Group):
    """The group of subcommands. It accepts a launcher's full path, and explains unknown names."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = Path(args[0]).name
        if name in LAUNCHERS:
            return args[0], self.commands[name], args[1:]
        if args[0] not in self.commands and not ctx.resilient_parsing:
            hint = words.suggestion(name, self.commands)
            if not hint.endswith("?"):
                hint = f"to watch it, write: hangwatch run -- {args[0]} ..."
            raise HangwatchError(f"{args[0]!r} is no command of hangwatch's; {hint}")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@settings_options
@click.version_option(__version__, prog_name="hangwatch")
@click.pass_context
def cli(context: click.Context, /, **flags: Any) -> None:
    """Name the rank and the line that hang a training job.

    \b
    Example:
      hangwatch torchrun --nproc-per-node 4 train.py

    \b
    Shell completion (or zsh_source, fish_source):
      eval "$(_HANGWATCH_COMPLETE=bash_source hangwatch)"
    """
    if context.invoked_subcommand is None:
        raise HangwatchError("no command; try `hangwatch torchrun ARGS`, or `hangwatch --help`")
    if Path(context.invoked_subcommand).name not in (*LAUNCHERS, "run"):
        logs.silence()  # The wrapper sets up its own logging, at no cost to the job's start.


def _watch(command: list[str], context: click.Context, flags: dict[str, Any]) -> int:
    chosen = Settings() if is_disabled() else chosen_settings(context, flags)
    if Path(command[0]).name == "sbatch" and not is_disabled():
        from hangwatch.launch.slurm import sbatch

        return sbatch.submit(command, chosen)
    from hangwatch.launch import wrapper

    return wrapper.run(command, chosen)


def _prefix() -> int:
    context = click.get_current_context()
    return _watch([str(context.info_name), *context.args], context, {})


for _name, _example in LAUNCHERS.items():
    _help = f"Run {_name} under watch: hangwatch {_name} {_example}"
    cli.add_command(_Prefix(_name, callback=_prefix, help=_help, short_help=_help))


@cli.command(context_settings={"allow_interspersed_args": False})
@settings_options
@click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=a_path("file"))
@click.pass_context
def run(context: click.Context, /, command: tuple[str, ...], **flags: Any) -> int:
    """Run any command under watch.

    \b
    Example:
      hangwatch run --timeout 2m --on-hang kill -- python train.py
    """
    if not command:
        raise HangwatchError("no command to run; write: hangwatch run [OPTIONS] -- COMMAND...")
    return _watch(list(command), context, flags)


@cli.command()
@settings_options
@click.pass_context
def env(context: click.Context, /, **flags: Any) -> None:
    """Print the variables after which every job is watched.

    \b
    Example:
      eval "$(hangwatch env)"
      torchrun --nproc-per-node 4 train.py
    """
    from hangwatch.launch import environment

    for name, value in environment.variables(given_flags(context, flags)).items():
        click.echo(os.fsencode(f"export {name}={shlex.quote(value)}"))


cli.add_command(trial.demo)
cli.add_command(live.status)
cli.add_command(live.dump)
cli.add_command(reports.report)
cli.add_command(history.history)
cli.add_command(unwatched.analyze)
cli.add_command(unwatched.attach)
cli.add_command(trial.doctor)


def main() -> None:
    """Run the command line. An error becomes one line on stderr and an exit status."""
    try:
        status = cli.main(prog_name="hangwatch", standalone_mode=False)
    except HangwatchError as error:
        message, status = str(error), error.status
    except click.ClickException as error:
        message, status = f"{error.format_message()} See --help.", EXIT_OWN_ERROR
    except click.Abort:
        exit_with(-signal.SIGINT)
    else:
        exit_with(status or 0)
    click.echo(f"hangwatch: {words.plain(message)}", err=True)
    exit_with(status)
