"""The text of `hangwatch status`, and the help of each command."""

import pytest
from rich.cells import cell_len

from hangwatch.cli import cli
from hangwatch.model.status import Notice, Row, Status, WorldStatus
from hangwatch.report import board


def test_a_status_fits_80_columns_and_a_screen_whatever_it_holds():
    wide = "非常长的名字" * 30 + "\x1b[2J"
    facts = {"step": (10**9, 10**9 + 5), "phase": "checkpoint", "call": "monitored_barrier"}
    facts |= {"call_number": (10**12, 10**12), "since_progress_s": (1e7, 1e7), "hosts": [wide]}
    facts |= {"gpus": [7], "gpu_percent": (10, 100), "place": wide, "bar": wide}
    many = [Row(state="waiting", ranks=list(range(i, 2**17, 500)), **facts) for i in range(500)]
    world = WorldStatus(size=2**17, state="hung", summary=wide, step=1, rows=many)
    notices = [Notice("lagging_rank", wide, True, False, "out/incident-0001.txt", True)]
    status = Status(
        job="1", host=wide, script=wide, state="hung", worlds=[world], incidents=notices
    )
    lines = board.render([status]).plain.splitlines()
    assert max(map(cell_len, lines)) <= 80 and len(lines) <= 24
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("call", ["new_group", "split_group", "shrink_group"])
def test_a_call_that_makes_a_group_is_shown_without_a_number(call):
    rows = [Row(state="waiting", ranks=[0], call=call, call_number=(3, 3))]
    world = WorldStatus(size=1, state="hung", summary="", step=1, rows=rows)
    status = Status(job="1", host="n1", script="train.py", state="hung", worlds=[world])
    text = board.render([status]).plain
    assert call in text and "#3" not in text


@pytest.mark.parametrize("name", sorted(cli.commands))
def test_every_commands_help_has_an_example(name):
    assert f"hangwatch {name}" in cli.commands[name].help.rpartition("Example:")[2]
