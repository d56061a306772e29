"""The table of the frameworks and libraries that hangwatch knows.

To support another framework, add a row to `FRAMEWORKS`. If its steps or collectives should be
recorded, also add a module to `hooks/` and name it in the row. The agent, the diagnosis and
`attach` all derive their lists from this table.

Every Python process of a job imports this module, so it holds plain data and imports nothing.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

# What a stack frame can mean besides a phase. The strings are written to the journal.
TRANSFERRING = "flowing"  # Saving or loading, so bytes read or written count as progress.
FETCHING = "fetching"  # Fetching a batch, which is part of whatever phase surrounds it.
COMPILING = "compiling"
IN_JOIN = "shadowing"  # Inside torch's Join, so collectives count as progress.
FORWARD = "forward"  # Inside a model that is wrapped for training.
IN_MODEL = "model"  # Inside any model.
COMMUNICATING = "communicating"


class Framework:
    """One row of the table. A path in a row matches any file whose name contains it.

    Naming:
        name: The top-level module.
        library: Its files are never the user's code, even in a source checkout. A rank that has
            imported it reports its name and its version.
        versioned: A rank reports its version, although it is not a `library`.
        reported_modules: More modules that a rank reports once it has imported them. Advice on
            settings is chosen by the reported names.

    Hooks, each given as (a module in `hooks/`, a function in it):
        hooks: By module name. The function gets that module just after the job imports it.
        program_hooks: By program name. The function runs when a process starts as that program.
        steps: "hooks" if its hooks count training steps. "bars" if it trains without hooks, so
            that progress bars must count them even when a hooked framework is imported too.

    Processes:
        launchers: The scripts and `python -m` modules that start ranks and are not ranks.
        rank_variables: Each entry is (the variable with the rank, the variable with the world's
            size, the variables whose values tell two launches apart).
        local_rank_variables: The variables with a rank's index on its node.
        recovers: A job that has imported it replaces failed ranks by itself.

    Stack frames:
        frames: Each entry is (a path, function names or () for all, a phase or a flag above).
        collective_paths: Its Python functions for collectives. A thread in one is communicating.
        blocking_paths: Other files in which the diagnosis takes a thread to wait for other ranks.
        plumbing_paths: Files that only pass a call on, and so are never named as its caller.

    For `attach`, which sees stacks and cannot see imports:
        attach_marker: (layer, name, path). A rank with a frame in the path is reported as using
            the name. Higher layers build on lower ones, and are listed first.
        attach_communication_paths: A thread with a frame in one of these is communicating.
        attach_call_paths: The files whose function gives that communication its name.
    """

    def __init__(
        self,
        name: str,
        *,
        library: bool = False,
        versioned: bool = False,
        reported_modules: tuple[str, ...] = (),
        hooks: dict[str, tuple[str, str]] | None = None,
        program_hooks: dict[str, tuple[str, str]] | None = None,
        steps: str | None = None,
        launchers: tuple[str, ...] = (),
        rank_variables: tuple[tuple[str, str, tuple[str, ...]], ...] = (),
        local_rank_variables: tuple[str, ...] = (),
        recovers: bool = False,
        frames: tuple[tuple[str, tuple[str, ...], str], ...] = (),
        collective_paths: tuple[str, ...] = (),
        blocking_paths: tuple[str, ...] = (),
        plumbing_paths: tuple[str, ...] = (),
        attach_marker: tuple[int, str, str] | None = None,
        attach_communication_paths: tuple[str, ...] = (),
        attach_call_paths: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.library = library
        self.versioned = library or versioned
        self.reported_modules = reported_modules
        self.hooks = hooks or {}
        self.program_hooks = program_hooks or {}
        self.steps = steps
        self.launchers = launchers
        self.rank_variables = rank_variables
        self.local_rank_variables = local_rank_variables
        self.recovers = recovers
        self.frames = frames
        self.collective_paths = collective_paths
        self.blocking_paths = blocking_paths
        self.plumbing_paths = plumbing_paths
        self.attach_marker = attach_marker
        self.attach_communication_paths = attach_communication_paths
        self.attach_call_paths = attach_call_paths


_C10D = "/torch/distributed/distributed_c10d.py"

# Reports list names and versions in this order, and rank variables are tried in this order.
FRAMEWORKS = (
    Framework("tqdm", hooks={"tqdm.std": ("tqdm", "watch_bars")}),
    Framework(
        "torch",
        library=True,
        hooks={
            "torch.compiler": ("dynamo", "hide_agent"),
            "torch": ("training", "watch_torch"),
            "torch.multiprocessing.spawn": ("spawn", "watch_spawn"),
            "torch.distributed.distributed_c10d": ("groups", "watch_groups"),
            "torch.distributed.checkpoint.state_dict_loader": ("resuming", "watch_sharded"),
            "torch.distributed.elastic.multiprocessing.api": ("launchers", "watch_signals"),
            "torch.distributed.elastic.rendezvous.registry": ("launchers", "watch_torchrun"),
        },
        steps="hooks",
        launchers=("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        rank_variables=(
            ("RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT")),
            ("LOCAL_RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT")),
        ),
        local_rank_variables=("LOCAL_RANK",),
        frames=(
            (_C10D, ("init_process_group",), "startup"),
            (_C10D, ("destroy_process_group",), "shutdown"),
            ("/torch/serialization.py", ("save",), "checkpoint"),
            ("/torch/distributed/checkpoint/", (), "checkpoint"),
            ("/torch/serialization.py", ("load",), TRANSFERRING),
            ("/torch/utils/data/dataloader.py", ("__next__",), FETCHING),
            ("/torch/utils/data/_utils/worker.py", ("_worker_loop",), FETCHING),
            ("/torch/_dynamo/convert_frame.py", ("_compile",), COMPILING),
            ("/torch/_inductor/compile_fx.py", ("compile_fx", "compile_fx_inner"), COMPILING),
            ("/_inductor/runtime/triton_heuristics.py", ("benchmark_all_configs",), COMPILING),
            ("/torch/utils/cpp_extension.py", ("_jit_compile",), COMPILING),
            ("/torch/distributed/algorithms/join.py", ("__exit__",), IN_JOIN),
            ("/torch/nn/parallel/distributed.py", ("forward",), FORWARD),
            ("/torch/nn/modules/module.py", ("_call_impl",), IN_MODEL),
        ),
        collective_paths=(_C10D,),
        blocking_paths=("/torch/distributed/_functional_collectives.py",),
        plumbing_paths=(
            "/torch/distributed/c10d_logger.py",
            "/torch/autograd/",
            "/torch/_ops.py",
            "/typing_extensions.py",  # It wraps the collectives whose names are deprecated.
        ),
        attach_communication_paths=("/torch/distributed/", "/torch/nn/parallel/"),
        attach_call_paths=("/distributed_c10d.py", "/_functional_collectives.py"),
    ),
    Framework(
        "transformers",
        library=True,
        reported_modules=("transformers.trainer",),
        hooks={"transformers.trainer": ("trainers", "watch_transformers")},
        frames=(
            ("/transformers/trainer.py", ("evaluate", "predict", "evaluation_loop"), "eval"),
            ("/transformers/", ("_save_checkpoint", "save_model", "save_pretrained"), "checkpoint"),
            ("/transformers/trainer.py", ("training_step",), FORWARD),
        ),
        attach_marker=(5, "transformers.trainer", "/transformers/trainer.py"),
    ),
    Framework(
        "accelerate",
        library=True,
        hooks={"accelerate.utils.environment": ("launchers", "watch_accelerate")},
        launchers=(
            "accelerate",
            "accelerate-launch",
            "accelerate.commands.launch",
            "accelerate.commands.accelerate_cli",
        ),
        frames=(
            ("/accelerate/accelerator.py", ("save_state", "save_model", "save"), "checkpoint"),
        ),
        attach_marker=(2, "accelerate", "/accelerate/"),
    ),
    Framework(
        "datasets",
        library=True,
        # Listed file by file, since many projects have a `datasets` folder of their own.
        frames=(
            ("/datasets/arrow_dataset.py", (), "data"),
            ("/datasets/arrow_reader.py", (), "data"),
            ("/datasets/arrow_writer.py", (), "data"),
            ("/datasets/builder.py", (), "data"),
            ("/datasets/combine.py", (), "data"),
            ("/datasets/dataset_dict.py", (), "data"),
            ("/datasets/iterable_dataset.py", (), "data"),
            ("/datasets/load.py", (), "data"),
            ("/datasets/download/download_manager.py", (), "data"),
            ("/datasets/utils/py_utils.py", (), "data"),
        ),
    ),
    Framework(
        "deepspeed",
        library=True,
        hooks={
            "deepspeed.launcher.multinode_runner": ("launchers", "watch_deepspeed_runners"),
            "deepspeed.runtime.engine": ("deepspeed", "watch_engine"),
        },
        program_hooks={"deepspeed.launcher.launch": ("launchers", "announce_deepspeed_node")},
        launchers=("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"),
        frames=(
            ("/deepspeed/runtime/pipe/engine.py", ("eval_batch",), "eval"),
            ("/deepspeed/runtime/engine.py", ("save_16bit_model",), "checkpoint"),
            ("/deepspeed/runtime/engine.py", ("forward",), FORWARD),
        ),
        attach_marker=(1, "deepspeed", "/deepspeed/"),
        attach_communication_paths=("/deepspeed/comm/",),
    ),
    Framework(
        "lightning",
        library=True,
        hooks={"lightning.pytorch.trainer.trainer": ("trainers", "watch_lightning")},
        # These paths match pytorch_lightning too.
        frames=(
            ("/trainer/connectors/data_connector.py", ("prepare_data",), "data"),
            ("/loops/evaluation_loop.py", (), "eval"),
            ("/loops/prediction_loop.py", (), "eval"),
        ),
        attach_marker=(4, "lightning", "/lightning/"),
    ),
    Framework(
        "pytorch_lightning",
        library=True,
        hooks={"pytorch_lightning.trainer.trainer": ("trainers", "watch_lightning")},
        attach_marker=(3, "pytorch_lightning", "/pytorch_lightning/"),
    ),
    Framework(
        "paddle",
        library=True,
        hooks={
            "paddle": ("paddle", "watch_paddle"),
            "paddle.distributed.parallel": ("paddle", "watch_init"),
        },
        steps="hooks",
        launchers=("paddle.distributed.launch", "fleetrun"),
        rank_variables=(("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", ("PADDLE_MASTER",)),),
        local_rank_variables=("PADDLE_LOCAL_RANK",),
        frames=(
            ("/paddle/distributed/fleet/", ("eval_batch",), "eval"),
            ("/paddle/framework/io.py", ("save",), "checkpoint"),
        ),
        collective_paths=("/paddle/distributed/communication/",),
        attach_call_paths=("/distributed/communication/",),
    ),
    Framework("mindspore", library=True, steps="bars"),
    Framework(
        "jax",
        steps="bars",
        frames=(
            ("/jax/_src/distributed.py", ("initialize",), "startup"),
            ("/jax/_src/compiler.py", ("compile_or_get_cached",), COMPILING),
            ("/jax/_src/interpreters/mlir.py", ("lower_jaxpr_to_module",), COMPILING),
        ),
    ),
    Framework("tensorflow", steps="bars"),
    Framework("hangwatch", library=True),  # A job's stack enters it through `hangwatch.phase`.
    Framework(
        "llamafactory",
        versioned=True,
        reported_modules=("llamafactory",),
        attach_marker=(6, "llamafactory", "/llamafactory/"),
    ),
    Framework(
        "vllm",
        hooks={"vllm.distributed.device_communicators.pynccl": ("pynccl", "watch_communicator")},
    ),
    Framework(
        "sglang",
        hooks={
            "sglang.srt.distributed.device_communicators.pynccl": ("pynccl", "watch_communicator")
        },
    ),
    Framework(
        "ray",
        library=True,
        hooks={
            "ray._private.worker": ("ray", "watch_worker"),
            "ray._private.runtime_env.context": ("ray", "watch_environments"),
            "ray.train.v2._internal.execution.worker_group.thread_runner": (
                "ray",
                "watch_training",
            ),
            "ray.experimental.tqdm_ray": ("ray", "watch_bars"),
        },
        launchers=("ray", "ray.scripts.scripts"),
        frames=(
            ("/ray/train/", ("_upload_checkpoint", "persist_current_checkpoint"), "checkpoint"),
        ),
    ),
    Framework("torchft", recovers=True),
    Framework(
        "safetensors",
        frames=(
            ("/safetensors/", ("save_file", "save_model"), "checkpoint"),
            ("/safetensors/", ("load_file",), TRANSFERRING),
        ),
    ),
    Framework(
        "triton",
        frames=(
            # Other functions in these files run at every launch of a kernel.
            ("/triton/compiler/", ("compile",), COMPILING),
            ("/triton/runtime/autotuner.py", ("_bench",), COMPILING),
        ),
    ),
)


def step_source(modules: Container[str]) -> str | None:
    """Return the `steps` of the frameworks among these imported modules. "bars" wins."""
    found = {row.steps for row in FRAMEWORKS if row.steps and row.name in modules}
    return "bars" if "bars" in found else next(iter(found), None)


def libraries() -> list[str]:
    """Return the packages that are never the user's code."""
    return [row.name for row in FRAMEWORKS if row.library]


def local_rank_variables() -> list[str]:
    """Return the frameworks' variables for a rank's index on its node."""
    return [name for row in FRAMEWORKS for name in row.local_rank_variables]


def waiting_paths() -> list[str]:
    """Return the paths in which an innermost frame means a wait for other ranks."""
    return [path for row in FRAMEWORKS for path in row.collective_paths + row.blocking_paths]


def plumbing_paths() -> list[str]:
    """Return the paths of the files that only pass a call on."""
    return [path for row in FRAMEWORKS for path in row.plumbing_paths]


def attach_markers() -> dict[str, str]:
    """Return the path that reveals each reported name in a stack, highest layer first."""
    markers = sorted((row.attach_marker for row in FRAMEWORKS if row.attach_marker), reverse=True)
    return {name: path for _, name, path in markers}


def attach_communication_paths() -> list[str]:
    """Return the paths in which `attach` takes a thread to be communicating."""
    return [path for row in FRAMEWORKS for path in row.attach_communication_paths]


def attach_call_paths() -> list[str]:
    """Return the paths from which `attach` takes the name of a communication call."""
    return [path for row in FRAMEWORKS for path in row.attach_call_paths]
