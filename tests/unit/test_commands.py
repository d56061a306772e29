"""What a report says of a child that is not Python."""

import pytest
from states import at, channel, reported, snapshot, state

from hangwatch.model import Frame, Process
from hangwatch.probes.commands import outline
from hangwatch.report import text


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/usr/bin/aws s3 sync /data/Run1 s3://key:secret@bucket", "aws s3 sync /data/Run1 ..."),
        ("hf upload --token abc.def out/model.bin", "hf upload --token ... out/model.bin"),
        ("curl -u me:secret --header=secret https://a/?key=secret", "curl -u ..."),
        ("wandb login 0123abcdef", "wandb login ..."),
        ("mysql -psecret", "mysql ..."),
        ("", ""),
    ],
)
def test_an_outline_hides_what_may_be_a_secret(command, expected):
    assert outline(command.split(" ")) == expected


def test_a_shell_is_outlined_by_its_script():
    script = "KEY=secret tool && cat a/b | gzip > b.gz"
    assert outline(["/bin/sh", "-c", script]) == "... tool && cat a/b | gzip > b.gz"


def test_a_child_that_is_not_python_has_a_command_and_no_line():
    child = Process(7, "sh", 101, python=False, command="cat a/b | gzip")
    stuck = state(1, blocked=False, children=[child])
    stuck.process.main.stack = (at(9), Frame("/lib/subprocess.py", 1, "wait"))
    found = snapshot(state(0, [(channel(range(2)), "barrier", 5)]), stuck, overdue=True)
    said = "child sh of rank 1 (n1, pid 7) has not ended\n      its command is `cat a/b | gzip`"
    assert said in text.render(reported(found))
