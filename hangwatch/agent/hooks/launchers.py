"""Learns from a launcher where its nodes meet, and makes it carry the agent to them.

These hooks run inside the launcher, which has already combined its flags, variables and files. They
also find a launcher that a shell script starts, which the wrapper cannot see.
"""

from __future__ import annotations

import binascii
import json
import os
import sys

from .. import discovery, layout, process
from ..safety import observe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _announce(kind: str, **fields: object) -> None:
    """Describe a launch to the relay, in the run folder's `PID.launch`."""
    path = f"{process.run_dir}/{os.getpid()}.launch"
    if os.path.isdir(process.run_dir):
        with open(path + ".new", "w") as file:
            json.dump({"pid": os.getpid(), "kind": kind, **fields}, file)
        os.rename(path + ".new", path)


def _rendezvous(parameters: Any) -> None:
    endpoint = str(parameters.endpoint or "").strip()
    static = parameters.backend == "static"
    _announce(
        "torchrun",
        id=f"{endpoint} {parameters.run_id}",
        address=endpoint,
        nodes=int(parameters.min_nodes),
        spans=int(parameters.max_nodes) > 1,
        index=int(parameters.get("rank", 0)) if static else None,
        hostlist=os.environ.get("SLURM_STEP_NODELIST", ""),
    )


def watch_torchrun(registry: Any) -> None:
    """Announce torchrun's rendezvous settings when it creates its rendezvous handler."""
    observe(registry, "get_rendezvous_handler", _rendezvous)


def _hosts(world_info: str) -> list[tuple[str, int]]:
    """Decode DeepSpeed's world info into (host, number of slots) pairs, in rank order."""
    hosts = json.loads(binascii.a2b_base64(world_info.replace("-", "+").replace("_", "/")))
    return [(host, len(slots)) for host, slots in hosts.items()]


def announce_deepspeed_node() -> None:
    """Announce the launch from the command line of `deepspeed.launcher.launch`.

    DeepSpeed's runner writes that command line, always in the form `--name=value`.
    """
    options = dict(word.partition("=")[::2] for word in reversed(sys.argv))
    if "--world_info" in options and "--master_addr" in options:
        hosts = _hosts(options["--world_info"])
        address = f"{options['--master_addr']}:{options.get('--master_port', '')}"
        _announce(
            "deepspeed",
            id=address,
            address=address,
            nodes=len(hosts),
            spans=len(hosts) > 1,
            index=int(options.get("--node_rank", 0)),
            homes=hosts,
        )


def _export(runner: Any, environment: Any, *args: Any, **kwargs: Any) -> None:
    """Add the agent's variables to those that a DeepSpeed runner exports to its nodes.

    This runs after the runner has read the user's `.deepspeed_env`, which may set PYTHONPATH.
    """
    if layout.JOB_VARIABLE not in os.environ:
        return
    exported = runner.exports.get("PYTHONPATH", "")
    if discovery.SITE_DIR not in exported:
        quoted = len(exported) > 1 and exported[0] == exported[-1] == '"'
        runner.add_export(
            "PYTHONPATH", discovery.with_agent(exported[1:-1] if quoted else exported)
        )
    for name in layout.EXPORTED:
        if name in os.environ:
            runner.add_export(name, os.environ[name])
    _announce("runner", homes=_hosts(runner.world_info_base64))


def watch_deepspeed_runners(module: Any) -> None:
    """Hook each of DeepSpeed's multi-node runners, just before it builds its command."""
    for runner in module.MultiNodeRunner.__subclasses__():
        observe(runner, "get_cmd", _export)
