"""Slurm's notations: lists of nodes, options, and the copy of a script."""

import base64

import pytest

from hangwatch.agent import discovery, layout
from hangwatch.launch.slurm import options, script, srun
from hangwatch.model import hostlist
from hangwatch.model.settings import Settings


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n1", "n1"),
        ("gpu[08-10,007],login", "gpu08 gpu09 gpu10 gpu007 login"),
        ("r[1-2]n[1,3]-ib", "r1n1-ib r1n3-ib r2n1-ib r2n3-ib"),
        ("n[1-999999999]", ""),
        ("n[1-999]x[1-999]", ""),
        ("n[a]", ""),
    ],
)
def test_lists_of_nodes(text, names):
    assert hostlist.expand(text) == names.split()


@pytest.mark.parametrize(
    ("program", "line"),
    [
        ("sbatch", "-N2 -p gpu --time 5 --part=x HERE -J x"),
        ("sbatch", "--exclusive --nice --pars --wait -vW -k HERE"),
        ("sbatch", "-Wp gpu --wait-all-nodes 1 --container c --exclude n1 HERE"),
        ("sbatch", "-N1 : -N2 -- HERE"),
        ("srun", "--wait 5 -W 5 -lu -K1 -K --kill-on-bad-exit HERE --export x"),
        *(("srun", f"--{flag} HERE x") for flag in ("whole", "who", "interactive", "stepmgr")),
        *(("srun", f"--{flag} HERE x") for flag in ("async", "parsable", "debugger-test", "pty")),
        ("srun", "--wai 5 --par gpu --cons a100 --contig HERE x"),
    ],
)
def test_where_the_options_end(program, line):
    assert line.split()[options.parse(program, line.split())[1]] == "HERE"


OURS = f"{layout.JOB_VARIABLE},{layout.SITE_VARIABLE}"
SITE = discovery.SITE_DIR


@pytest.mark.parametrize(
    ("args", "inherited", "expected"),
    [
        ("-N2 tool --export onnx", "ALL", "-N2 tool --export onnx"),
        ("tool", "NONE", f"--export={OURS},PYTHONPATH={SITE} tool"),
        ("--export A=1,PYTHONPATH -l tool", "ALL", f"--export=A=1,PYTHONPATH,{OURS} -l tool"),
        ("--export=ALL,PYTHONPATH=/x tool", "NONE", f"--export=ALL,PYTHONPATH={SITE}:/x tool"),
        ("--whole --exp=A tool", "ALL", f"--whole --export=A,{OURS},PYTHONPATH={SITE} tool"),
        ("--whole tool --export onnx", "ALL", "--whole tool --export onnx"),
        ("a : --export=NONE b", "ALL", f"a : --export={OURS},PYTHONPATH={SITE} b"),
    ],
)
def test_srun_exports_the_agent_and_nothing_more(args, inherited, expected):
    job = discovery.describe("/no/such/folder", "")
    environ = {layout.JOB_VARIABLE: job, layout.SITE_VARIABLE: SITE, "SLURM_EXPORT_ENV": inherited}
    assert srun.adapt(args.split(), environ)[0] == expected.split()


def test_the_copy_gives_back_the_script_and_the_settings_and_holds_no_url(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = b"#!/bin/sh\n# \xff\nexit\n# hangwatch 1 AAAA\nno newline"
    chosen = Settings(timeout={"train": 5.0}, coordinator=("::1", 7), notify_url="http://h/T0KEN")
    copy = script.wrap(text, "a.sh", chosen)
    assert script.unwrap(copy) == (text, chosen)
    assert b"T0KEN" not in base64.b64decode(copy.partition(b"# hangwatch 1 ")[2].split()[0])
