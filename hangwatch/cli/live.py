"""The commands that query a running job: `status` and `dump`."""

import click
from click.shell_completion import CompletionItem


def _complete_job(context: click.Context, _: click.Parameter, begun: str) -> list[CompletionItem]:
    from hangwatch import schedulers
    from hangwatch.client import local

    names = [
        *(job.name for job in local.jobs()),
        *(job.shown_id for job in schedulers.installed().queued(hurried=True)),
    ]
    found = [CompletionItem(name) for name in dict.fromkeys(names) if name.startswith(begun)]
    return found or [CompletionItem(begun, type="dir")]


_job = click.argument("job", required=False, shell_complete=_complete_job)


@click.command()
@_job
@click.option("--watch", is_flag=True, help="Keep it live, until the job ends or Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="For scripts; with --watch, a line a second.")
def status(job: str | None, watch: bool, as_json: bool) -> None:
    """Show whether a job is stuck, and where its ranks stand.

    JOB is Slurm's id, a pid of the job's, or its --out folder. Without it, all your jobs on this
    node are shown, or else your one Slurm job.

    \b
    Example:
      hangwatch status --watch 48211
    """
    from hangwatch.client import showing

    (showing.watch if watch else showing.status)(job, as_json)


@click.command()
@_job
@click.option(
    "--native", is_flag=True, help="Add C frames. Each rank pauses for a moment; needs ptrace."
)
def dump(job: str | None, native: bool) -> None:
    """Print the merged stacks of all ranks now. The job goes on.

    JOB is as for `status`.

    \b
    Example:
      hangwatch dump --native 48211
    """
    from hangwatch.client import showing

    click.echo(showing.dump(job, native), nl=False)
