"""Jobs of thousands of ranks, whose relays send keepalives and merge their answers."""

import json
import os
import subprocess
import sys

import pytest
from crowd import LOADING, ODD, Crowd
from jobs import blamed, until

from hangwatch.agent.discovery import helper_command
from hangwatch.coordinator.sockets import Sockets
from hangwatch.launch import injection
from hangwatch.model.plan import JobPlan
from hangwatch.model.settings import Settings
from hangwatch.runtime.rundir import RunDir
from hangwatch.transport import link, wire


@pytest.mark.parametrize("mismatch", [False, True], ids=["a stuck rank", "a mismatch"])
def test_of_thousands_the_one_rank_is_named_and_few_send_their_full_state(tmp_path, mismatch):
    crowd = Crowd(2560, tmp_path, timeout="off" if mismatch else 15.0)

    def rows():
        reply = link.query(crowd.run_dir, wire.Query("status"), 10)
        worlds = reply.status.worlds if reply else []
        return [(row.state, len(row.ranks)) for world in worlds for row in world.rows]

    try:
        crowd.start()
        until(lambda: rows() == [("running", 2560)], "all ranks")
        crowd.hang(1821, mismatch)
        until((tmp_path / "incident-0001.html").exists, "a verdict")
        until(lambda: rows()[0] == ("suspect", 1) and rows()[-1][0] == "waiting", "its status")
    finally:
        crowd.end()
    incident = json.loads((tmp_path / "incident-0001.json").read_text())
    assert blamed(incident) == [(1821, (ODD if mismatch else LOADING).line)]
    assert len(incident["waiting"]) == (319 if mismatch else 2559)
    saved = json.loads((tmp_path / "snapshot-0001.json").read_text())["ranks"]
    assert 1 < sum(len(state["calls"]) > 1 for state in saved.values()) < 200


def test_a_real_relay_sends_keepalives_and_merges_ranks_in_the_same_state(job, tmp_path_factory):
    run_dir = RunDir(tmp_path_factory.mktemp("run"))
    plan = JobPlan(Settings(), "out", "n1", os.getpid(), wrapped=False)
    run_dir.write_plan(plan)
    sockets = Sockets(run_dir)
    job.write("import time, hangwatch\nhangwatch.step()\ntime.sleep(999)\n")
    ranks = "for r in 0 1 2; do RANK=$r WORLD_SIZE=4096 $0 train.py & done; wait"
    command, watched = injection.prepare(["sh", "-c", ranks, sys.executable], run_dir, plan)
    relay_command = helper_command("hangwatch.node.relay", str(run_dir.path))
    with subprocess.Popen(relay_command, stdin=subprocess.PIPE, env=job.env) as relay:
        job.env = watched | job.env | {"PYTHONPATH": watched["PYTHONPATH"]}
        job.launch(command)
        heard = {}

        def hear(kind, condition=bool):
            def found():
                for route, message in sockets.receive(0.1):
                    heard[type(message)], heard["route"] = message, route
                    sockets.send(route, wire.Ack(wire.SendPolicy(heartbeat_s=600, quiet_s=1)))
                return kind in heard and condition(heard[kind]) and heard.pop(kind)

            return until(found, kind.__name__)

        try:
            hear(wire.Keepalive, lambda keepalive: keepalive.quiet and keepalive.moved == (0, 0, 0))
            last = hear(wire.Heartbeat, lambda sent: len(sent.beats) == 3)
            ids = [one.id for one in last.beats]

            def merged():
                sockets.send(
                    heard["route"], wire.StateRequest(1, ids, stacks=True, full_ids=ids[:1])
                )
                answer = hear(wire.StateReply)
                whole = [(s.beat.id, [f.line for f in s.process.stack]) for s in answer.states]
                return whole, [len(alike.ranks) for alike in answer.similar]

            until(lambda: merged() == ([(ids[0], [3])], [2]), "one rank whole, and two alike")
        finally:
            relay.kill()
            sockets.close()
            job.process.kill()
