"""Finds out what this machine has, and builds an environment around its torch for `check.py`.

It runs in the user's own Python, so it imports only the standard library.
"""

import configparser
import json
import os
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_ANOTHER = "activate an environment that has a CUDA torch, or set PYTHON to its Python"
_ASK_TORCH = """\
import json, torch, torch.distributed as dist
found = {"torch": torch.__version__, "cuda": torch.version.cuda}
found["works"] = torch.cuda.is_available() and torch.ones(2, device="cuda").sum().item() == 2
if found["works"] and dist.is_available() and dist.is_nccl_available():
    found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    found["cards"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
print(json.dumps(found))
"""
_PROGRAMS = {"hangwatch": "hangwatch.cli", "torchrun": "torch.distributed.run"}


class Missing(Exception):
    """The machine lacks something. The message says what, and what to do."""


def _run(*command, limit_s=120, **options):
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=limit_s, **options)
    except subprocess.TimeoutExpired:
        raise Missing(f"{Path(command[0]).name} has not answered in {limit_s} s") from None


def _last_line(text):
    return (text.strip().splitlines() or ["no message"])[-1]


def torch_version():
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise Missing(f"this Python has no torch; {_ANOTHER}") from None


def _driver():
    """Return the version of NVIDIA's driver. This is quick, unlike an import of torch."""
    if shutil.which("nvidia-smi") is None:
        raise Missing("there is no NVIDIA driver (no nvidia-smi); in a container, try --gpus all")
    done = _run("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", limit_s=30)
    if done.returncode or not done.stdout.strip():
        said = _last_line(done.stdout + done.stderr)
        raise Missing(f"nvidia-smi shows no GPU ({said}); on a cluster, ask for one")
    return done.stdout.split()[0]


def _cuda_build():
    if (version := torch_version()).endswith("+cpu"):
        raise Missing(f"torch {version} is built without CUDA; {_ANOTHER}")


def real_gpu():
    """Return the versions of the driver, the cards, torch and NCCL, or say what is missing."""
    found, problems = [], []
    for check in (_driver, _cuda_build):
        try:
            found.append(check())
        except Missing as problem:
            problems.append(str(problem))
    if problems:
        raise Missing("\n".join(problems))
    done = _run(sys.executable, "-c", _ASK_TORCH)
    if done.returncode:
        raise Missing(f"torch fails: {_last_line(done.stderr)}")
    torch = json.loads(_last_line(done.stdout))
    if not torch["cuda"]:
        raise Missing(f"torch {torch['torch']} is built without CUDA; {_ANOTHER}")
    if not torch["works"]:
        raise Missing(
            f"torch sees no GPU; check CUDA_VISIBLE_DEVICES, and that driver {found[0]} "
            f"supports CUDA {torch['cuda']}"
        )
    if "nccl" not in torch:
        raise Missing(f"torch {torch['torch']} is built without NCCL; {_ANOTHER}")
    return {
        "card": torch["cards"],
        "driver": found[0],
        "torch": f"{torch['torch']}, CUDA {torch['cuda']}",
        "NCCL": torch["nccl"],
    }


def software():
    """Return the versions of Python and of this checkout."""
    describe = ("git", "-C", ROOT, "describe", "--always", "--dirty")
    commit = _run(*describe).stdout.strip() if shutil.which("git") else ""
    python = f"{platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores"
    return {"Python": python, "hangwatch": commit or "not a git checkout"}


def borrow_torch(folder):
    """Make a virtual environment that has this checkout, and sees all that this Python sees.

    What is lacking is installed into it, and never into this Python's own. Return its `bin`.
    """
    venv.create(folder, symlinks=True)
    programs, python = folder / "bin", folder / "bin/python"
    asked = _run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    packages = Path(asked.stdout.strip())
    own = {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")}
    # --system-site-packages would show the base Python's packages, not a virtual environment's.
    lines = [f"import site; site.addsitedir({path!r})" for path in sys.path if path in own]
    (packages / "borrowed.pth").write_text("\n".join([str(ROOT), *lines, ""]))
    shutil.copy(ROOT / "hangwatch.pth", packages)
    for name, module in _PROGRAMS.items():
        code = f"#!{python}\nimport sys\nfrom {module} import main\nsys.exit(main())\n"
        (programs / name).write_text(code)
        (programs / name).chmod(0o755)
    _install(python)
    return programs


def _install(python):
    """Install hangwatch's libraries and pytest. It needs no index if the user has them all."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lists = (config["options"]["install_requires"], config["options.extras_require"]["unit"])
    wanted = [line for text in lists for line in text.splitlines() if line]
    has_pip = not _run(python, "-c", "import pip").returncode
    if not has_pip and _run(python, "-m", "ensurepip").returncode:
        raise Missing("this Python has neither pip nor ensurepip; install one of them")
    # The user's configuration names their index, but it must not choose where pip installs.
    options = ["--no-user", f"--prefix={python.parents[1]}", "--no-cache-dir", "--retries=1"]
    variables = {k: v for k, v in os.environ.items() if k not in ("PIP_TARGET", "PIP_ROOT")}
    done = _run(python, "-m", "pip", "install", *options, *wanted, limit_s=300, env=variables)
    if done.returncode:
        raise Missing(
            f"pip cannot install hangwatch's libraries: {_last_line(done.stderr)}\n"
            "without an index, set PIP_NO_INDEX=1, and PIP_FIND_LINKS to a folder of their wheels"
        )
