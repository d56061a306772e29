"""Learns from a launcher where its nodes meet, and makes it carry the agent to them.

These hooks run inside the launcher, which has already combined its flags, variables and files. They
also find a launcher that a shell script starts, which the wrapper cannot see.
"""

from __future__ import annotations

import binascii
import json
import os
import sys
import time

from .. import discovery, layout, leftovers, process
from ..safety import copy_metadata, note_fault, observe, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NOTICE_S = 0.3  # The relay should hear of a signal before torchrun ends the ranks.


def _announce(kind: str, **fields: object) -> None:
    """Describe a launch to the relay, in the run folder's `PID.launch`."""
    process.launch_begins()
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


def _told_to_stop(error: Any, *args: Any, **kwargs: Any) -> None:
    """Pass torchrun's signal to the node daemon, if no wrapper is there to have seen it."""
    if process.began_job and not os.path.exists(f"{process.run_dir}/killed"):
        try:
            os.kill(int(os.readlink(f"{process.run_dir}/owner")), error.sigval)
        except OSError:
            return
        time.sleep(_NOTICE_S)


def watch_signals(api: Any) -> None:
    """Hook the exception that torchrun raises when it is told to stop."""
    if hasattr(api, "SignalException"):
        observe(api.SignalException, "__init__", after=_told_to_stop)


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
    process.launch_begins()
    if layout.JOB_VARIABLE not in os.environ:
        return
    if leftovers.is_copy(runner.exports):
        _drop_leftovers(runner)
    python_path = _unquoted(runner.exports.get("PYTHONPATH", ""))
    runner.add_export("PYTHONPATH", discovery.with_agent(python_path))
    for name in layout.EXPORTED:
        if name in os.environ:
            runner.add_export(name, os.environ[name])
    _announce("runner", homes=_hosts(runner.world_info_base64))
    if os.environ.get("HANGWATCH_SECRET"):
        discovery.hand_over_key(discovery.JobDescription(os.environ[layout.JOB_VARIABLE]))


def _unquoted(value: str) -> str:
    """Return an exported value without the quotes that the runner may have put around it."""
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value


def _drop_leftovers(runner: Any) -> None:
    """Remove another job's variables from a runner's exports, and from the files that gave them."""
    before = {name: _unquoted(value) for name, value in runner.exports.items()}
    after = leftovers.without_ours(before)
    for name, value in before.items():
        if name not in after:
            del runner.exports[name]
        elif after[name] != value:
            runner.add_export(name, after[name])
    for folder in (os.path.expanduser("~"), "."):
        path = os.path.join(folder, os.environ.get("DS_ENV_FILE", ".deepspeed_env"))
        try:
            if os.path.isfile(path) and leftovers.clean_file(path):
                advice = "if HANGWATCH_SECRET or HANGWATCH_NOTIFY_URL was set then, change it"
                warn(f"removed an earlier job's hangwatch variables from {path}; {advice}", path)
        except OSError as error:
            warn(f"cannot clean {path}: {error.strerror}; remove its HANGWATCH lines", path)


def watch_deepspeed_runners(module: Any) -> None:
    """Hook each of DeepSpeed's multi-node runners, just before it builds its command."""
    for runner in module.MultiNodeRunner.__subclasses__():
        observe(runner, "get_cmd", _export)


def watch_accelerate(module: Any) -> None:
    """Keep hangwatch's variables out of the lines that accelerate appends to `.deepspeed_env`.

    DeepSpeed's runner still inherits them, and `_export` passes on those that its nodes need.
    """
    original = getattr(module, "convert_dict_to_env_variables", None)
    if original is None:
        return

    def convert(current_env: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            current_env = leftovers.without_ours(current_env)
        except Exception as error:
            note_fault(error)
        return original(current_env, *args, **kwargs)

    module.convert_dict_to_env_variables = copy_metadata(convert, original)
