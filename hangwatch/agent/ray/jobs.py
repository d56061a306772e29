"""Carries a job's description from Ray's driver to its workers.

A raylet starts workers for any job, so a worker's environment does not say which job it serves.
The driver therefore puts the description into the metadata of its Ray job, which a worker reads at
its first task. Like any description it holds no secret: the key travels in a file.
"""

from __future__ import annotations

import os
import sys

from .. import discovery, layout, places, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_JOB, _ADDRESS, _USER_CODE = "hangwatch_job", "hangwatch_address", "hangwatch_user_code"
# Ray expands this on each node, to what `ray start` was given there.
_NODE_PATH = discovery.SITE_DIR + ":${PYTHONPATH}"


def pass_on(node: Any, job_config: Any) -> None:
    """Add this driver's job to the configuration with which it is about to connect to Ray."""
    text = os.environ[layout.JOB_VARIABLE]
    job_config.set_metadata(_JOB, text)
    job_config.set_metadata(_ADDRESS, str(node.node_ip_address))
    job_config.set_metadata(_USER_CODE, "\n".join(places.current_code_map().user))
    if node.head:
        return  # The driver has started this Ray, so its workers inherit the agent.
    runtime_env = dict(job_config.runtime_env or {})
    variables = runtime_env["env_vars"] = dict(runtime_env.get("env_vars") or {})
    given = variables.get("PYTHONPATH")
    variables["PYTHONPATH"] = _NODE_PATH if given is None else discovery.with_agent(given)
    variables[layout.SITE_VARIABLE] = discovery.SITE_DIR
    job_config.set_runtime_env(runtime_env)
    job = discovery.JobDescription(text)
    if job.run_dir == process.run_dir:
        process.mark("spread")
        discovery.hand_over_key(job)


def keep_agent(*args: object) -> None:
    """Put the agent back on PYTHONPATH, which a runtime environment may have replaced."""
    os.environ["PYTHONPATH"] = discovery.with_agent(os.environ.get("PYTHONPATH", ""))


def drop_empty_entry() -> None:
    """Undo the empty entry, which means the working folder, that a node without PYTHONPATH gets."""
    path, folder = os.environ.get("PYTHONPATH", ""), os.getcwd()
    if path.endswith(discovery.SITE_DIR + ":"):
        os.environ["PYTHONPATH"] = path[:-1]
        if folder in sys.path and folder not in map(os.path.abspath, path[:-1].split(":")):
            sys.path.remove(folder)


def join(job_config: Any, module: str) -> bool:
    """Make this worker part of its driver's job, and return whether that job is watched.

    `job_config` is None for a worker that belongs to no job. `module` holds the class or the
    function of the worker's first task.
    """
    metadata = dict(job_config.metadata) if job_config else {}
    if not module.startswith("ray.dashboard."):  # It starts the driver of `ray job submit`.
        for name in (layout.JOB_VARIABLE, layout.RUN_DIR_VARIABLE, layout.PARENT_VARIABLE):
            os.environ.pop(name, None)  # They are the raylet's.
    if _JOB not in metadata:
        return False
    os.environ[layout.JOB_VARIABLE] = metadata[_JOB]
    os.environ[layout.RAY_DRIVER_VARIABLE] = metadata[_ADDRESS]
    places.driver_folders = metadata[_USER_CODE].splitlines()
    return process.join_as_ray_worker()
