"""The keys of a cluster profile."""

from typing import Annotated

from jobctl.core.catalog import GPU_MODELS
from jobctl.core.store import spec
from jobctl.login.config.schema import Notify, Resources
from jobctl.login.config.validation import Section, key
from jobctl.login.config.values import Date, Duration, Keyed, Listed, Positive, TimeLimit, Variables, Word, one_of


class Price(Section):
    per_gpu_hour: Positive | None = key("The price of a GPU-hour.")
    per_billing_hour: Positive | None = key("The price of an hour of SLURM's billing unit. With both, they are added.")
    currency: str | None = key("Any name, such as `EUR`. Each currency has its own total.")

    def for_spec(self) -> spec.Price:
        return spec.Price(
            per_gpu_hour=self.per_gpu_hour, per_billing_hour=self.per_billing_hour, currency=self.currency
        )


class Grant(Section):
    gpu_hours: Positive | None = key("The size of the grant. `submit` refuses a run that cannot fit in what is left.")
    since: Date | None = key("The day on which the grant began, like `2026-01-31`.")
    account: Word | None = key("Only this account's runs count. By default, the profile's `resources.account`.")


class GpuType(Section):
    resources: Resources = key("More defaults for a job on this type, over the profile's.", factory=Resources)
    setup: Listed[str] = key("More shell lines, after the profile's.", factory=list)
    env: Variables = key("More variables for the ranks, over the profile's.", factory=dict)
    modules: Listed[Word] = key("More modules, loaded before the profile's.", factory=list)
    like: Annotated[str, one_of(*GPU_MODELS)] | None = key("The GPU that the estimate takes this type for.")
    memory_gib: Positive | None = key("One GPU's memory, for the estimate.")
    tflops: Positive | None = key("One GPU's 16-bit speed, for the estimate.")
    price: Price | None = key("This type's price, in place of the profile's.")


class Container(Section):
    image: str = key("The image's file, or its name in a registry.", "")
    runtime: Annotated[str, one_of("apptainer", "singularity", "pyxis")] = key("What runs the image.", "apptainer")
    mounts: Listed[str] = key(
        "Folders to mount beside those that jobctl knows of, as `/a` or `/a:/b:ro`.", factory=list
    )
    options: Listed[str] = key("More options of the runtime.", factory=list)

    def for_spec(self) -> spec.Container:
        return spec.Container(image=self.image, runtime=self.runtime, mounts=self.mounts, options=self.options)


class Profile(Section):
    resources: Resources = key("Defaults for an experiment's `resources`.", factory=Resources)
    gpu_request: Annotated[str, one_of("gres", "gpus-per-node", "none")] = key(
        "The option of `sbatch` that asks for GPUs, or `none` where nodes come whole.", "gres"
    )
    gpu_types: Keyed[str, GpuType] = key("What differs for each type of GPU, under its name.", factory=dict)
    setup: Listed[str] = key("Shell lines that a job runs after it has loaded the modules.", factory=list)
    env: Variables = key("Environment variables for the ranks.", factory=dict)
    python: str | None = key(
        "The ranks' Python. By default, that of the environment, or else the one that runs jobctl."
    )
    supervisor_python: str | None = key(
        "Any Python 3.10 or later on the nodes, where they cannot run the login node's."
    )
    clusters: Word | None = key("The cluster to submit to, as for SLURM's `--clusters`. By default, `SLURM_CLUSTERS`.")
    template: str | None = key("Your own Jinja template for the batch script.")
    container: Container | None = key("The container that the ranks run in.")
    home: str | None = key("Where runs are recorded: `~/jobctl` unless set. `JOBCTL_HOME` beats it.")
    scratch: str | None = key("Where checkpoints and the final model go. By default, the run's directory.")
    device: Annotated[str, one_of("cuda", "cpu")] = key(
        "`cpu` trains on the CPU. With `cuda`, a job whose torch sees no GPU fails at once.", "cuda"
    )
    requeue: bool = key("`false` where the site forbids requeueing.", True)
    submit_from_job: bool = key("`false` where a job may not submit jobs.", True)
    evaluation_resources: Resources = key("Defaults for an experiment's `evaluation.resources`.", factory=Resources)
    prepare_resources: Resources | None = key(
        "A job without GPUs, such as `{partition: cpu, cpus_per_gpu: 32}`, that prepares large data before training "
        "holds any. It runs one rank on each node, so `cpus_per_gpu` is its CPUs on each."
    )
    prepare_above_mb: Positive = key("Data of at least this many megabytes is large.", 200)
    modules: Listed[Word] = key("Modules that a job loads first.", factory=list)
    conda: str | None = key("The name or folder of a conda or micromamba environment to activate.")
    venv: str | None = key("The folder of a virtual environment to activate.")
    uv: str | None = key("The folder of a uv project, whose environment is used as it stands.")
    offline: bool = key("The nodes have no internet, so `submit` refuses what has not been downloaded.", False)
    local_dir: str | None = key(
        "Each node's own disk, such as `$SLURM_TMPDIR`, for the code, temporary files and caches. By default, its "
        "temporary folder, unless that is in memory."
    )
    host_suffix: Word | None = key("What a node's name on the fast network adds to its usual name.")
    interface: Word | None = key("The fast network's interface, for NCCL and Gloo.")
    network_gbit: Positive | None = key("The speed between nodes, for the estimate.")
    memory_request: bool = key("`false` where the site refuses `--mem`.", True)
    shortest_job: TimeLimit | None = key("A shorter time limit is raised to this.")
    poll_interval: Duration | None = key("The least time between two questions to SLURM while you wait or watch.")
    whole_nodes: bool = key(
        "Whole nodes are given and charged, so estimates and budgets count all their GPUs. A partition that says so "
        "itself needs no key.",
        False,
    )
    gpu_type_in_request: bool = key("`false` where a constraint or a partition picks the type of GPU.", True)
    price: Price | None = key("What the site charges.")
    co2e_g_per_kwh: Positive | None = key("The grams of CO₂e for each kWh of the site's grid.")
    grant: Grant | None = key("The project's grant of GPU-hours.")
    notify: Notify = key("How you are told that a run has ended, unless its experiment says.", factory=Notify)
    host: Word | None = key("On a laptop: the login node, as in `~/.ssh/config`, that each command is handed to.")
    host_dir: str | None = key("Where projects are copied to on that host: `jobctl/projects` in your home unless set.")
    host_jobctl: str | None = key("The jobctl command on that host, if a login shell there does not find it.")

    def gpu_type(self, name: str | None) -> GpuType:
        return self.gpu_types.get(name or "", _NO_GPU_TYPE)


_NO_GPU_TYPE = GpuType()
