"""The keys of an experiment."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidateAs, model_validator

from jobctl.core.data.formats import FORMATS
from jobctl.core.data.layouts import LAYOUTS
from jobctl.core.locations import LocalPath, Location, RunCheckpoint, location_of
from jobctl.login.config.document import is_null
from jobctl.login.config.validation import Invalid, Section, key
from jobctl.login.config.values import (
    Arguments,
    CodeReference,
    CommandLine,
    Count,
    CountFromZero,
    Delimiter,
    Duration,
    Fraction,
    FunctionWithArguments,
    Holdout,
    Keyed,
    Listed,
    ListOr,
    LongOption,
    MappingOr,
    Memory,
    Metrics,
    Number,
    OptionValue,
    PassedOn,
    PathOrConfig,
    Positive,
    PreprocessStep,
    PresetOrConfig,
    RunTag,
    Task,
    TimeLimit,
    VariableName,
    Variables,
    Word,
    Words,
    matching,
    one_of,
)

# The keys that `task: generate` has no use for.
TRAINING_ONLY = (
    "training", "deepspeed", "accelerate", "trainer", "rewards", "iterative", "evaluation", "checkpoints", "start_from",
    "model.lora", "model.merge_lora", "model.unsloth", "model.from_scratch", "model.special_tokens",
    "data.train", "data.eval", "data.eval_preprocess", "data.holdout", "data.long_rows", "data.labels",
    "data.streaming", "data.shuffle_buffer",
)  # fmt: skip
_SETS = ("train", "prompts", "eval")
_NAMING_A_SOURCE = {"name", "config", "split", "revision", "fraction"}
_TOKEN_ROLES = r"(bos|eos|unk|sep|pad|cls|mask)_token|(additional|extra)_special_tokens"

TokenRole = Annotated[
    str, matching(_TOKEN_ROLES, "a role", "write pad_token, eos_token or additional_special_tokens, for example")
]


class Model(Section):
    name: str | None = key("A hub id, a folder, or another run's weights as `run:RUN@best`, `@latest` or `@STEP`.")
    revision: str | None = key("A branch, tag or commit on the hub. The record keeps the commit that was loaded.")
    dtype: Annotated[str, one_of("auto", "float32", "bfloat16", "float16")] | None = key(
        "The type that the weights are loaded in. A 16-bit type also sets the precision of training."
    )
    tokenizer_path: str | None = key("Another tokenizer than the model's own, by hub id or folder.")
    chat_template: str | None = key("A Jinja file, or the template itself, in place of the tokenizer's.")
    attn_implementation: str | None = key(
        "As in `from_pretrained`. By default it is FlashAttention 2, where that is installed and suits the GPU and "
        "the model."
    )
    trust_remote_code: bool = key("Lets the model's repository run its own code, as in `from_pretrained`.", False)
    class_: str | None = key("A class of transformers, or your own as `file.py:name`, in place of the `Auto` class.")
    from_scratch: bool | None = key("Takes only the model's config, and starts from random weights.")
    special_tokens: MappingOr[Keyed[TokenRole, ListOr[Listed[str], str]], Listed[str]] | None = key(
        "A list of new special tokens, or a mapping such as `{pad_token: <pad>}`. The embeddings grow to fit."
    )
    lora: PassedOn | None = key("Trains an adapter with these arguments of PEFT's `LoraConfig`, as `{r: 16}`.")
    merge_lora: bool | None = key("Merges the adapter into the weights of the final model.")
    quantization: MappingOr[PassedOn, Annotated[str, one_of("4bit", "8bit")]] | None = key(
        "Loads the weights under an adapter as `4bit` or `8bit`, or with these arguments of `BitsAndBytesConfig`."
    )
    unsloth: bool | None = key("Loads the model through Unsloth.")
    config: PassedOn | None = key("Values in place of those in the model's config.json, as `{attention_dropout: 0.1}`.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_bare_name(cls, written: Any) -> Any:
        if isinstance(written, str):
            raise Invalid("must be a mapping", f"write model: {{name: {written}}}")
        return written

    @property
    def location(self) -> Location | None:
        return location_of(self.name, self.revision)

    @property
    def tokenizer_location(self) -> Location | None:
        return location_of(self.tokenizer_path)

    @property
    def local_folders(self) -> list[str]:
        """The model's and the tokenizer's, if they are not on the hub."""
        return [place.path for place in (self.location, self.tokenizer_location) if isinstance(place, LocalPath)]


class Source(Section):
    name: str = key("A file, a pattern, a folder, or a dataset on the hub.", "")
    config: str | None = key("The configuration of a dataset on the hub.")
    split: str | None = key("The split of a hub dataset or a saved one. Training takes `train` unless you name one.")
    revision: str | None = key("A branch, tag or commit of a dataset on the hub.")
    fraction: Fraction | None = key("Keeps a seeded random share of the rows. A smaller share is part of a larger one.")
    weight: Positive | None = key("This source's share of a mix. Without weights, the sources are joined.")
    format: Annotated[str, one_of(*dict.fromkeys(FORMATS.values()))] | None = key(
        "The file's format, where its name does not say."
    )
    header: ListOr[Listed[str], bool] | None = key("`false` if a CSV or TSV file has no header, or its columns' names.")
    delimiter: Delimiter | None = key("The character between the columns of a CSV or TSV file.")
    quoted: bool | None = key('`false` reads `"` in a CSV or TSV file as plain text.')
    columns: Keyed[str, str] | None = key("In place of `data.columns`, for this source.")
    preprocess: Listed[PreprocessStep] | None = key("In place of `data.preprocess`, for this source.")
    system_prompt: str | None = key("In place of `data.system_prompt`, for this source.")

    @model_validator(mode="after")
    def _require_name(self) -> "Source":
        if not self.name:
            raise Invalid("lacks name", "add the file's path, or the dataset's name on the hub")
        return self


def holds_sets(written: object) -> bool:
    """Whether `data.eval` is a mapping of named sets, and not the keys of one source."""
    return isinstance(written, Mapping) and not written.keys() & _NAMING_A_SOURCE


def _name_as_source(written: Any) -> Any:
    if isinstance(written, str):
        return {"name": written}
    return written


def _as_named_sets(written: Any) -> Any:
    """A lone set has the empty name."""
    if not holds_sets(written):
        return {"": written}
    if "" in written:
        raise Invalid("has a set without a name", "name each set")
    return written


Sources = Listed[Annotated[Source, BeforeValidator(_name_as_source, json_schema_input_type=str | Source)]]
NamedSets = Keyed[Annotated[str, matching(r"[^/]*", "a name for a set", "leave out the /")], Sources]


class Data(Section):
    train: Sources = key("The training data: a file, a pattern, a folder, a hub dataset, or a list.", factory=list)
    prompts: Sources = key("The rows that `task: generate` answers, named as for `data.train`.", factory=list)
    eval: Annotated[NamedSets, BeforeValidator(_as_named_sets, json_schema_input_type=Sources | NamedSets)] = key(
        "The evaluation data, named as for `data.train`; or a mapping of names to several sets.", factory=dict
    )
    columns: Keyed[str, str] | None = key("Renames columns, as `{prompt: subject}`. A dot reaches into a mapping.")
    preprocess: Listed[PreprocessStep] | None = key(
        "Steps that change each record after the renaming: expressions, or your own `file.py:function`."
    )
    eval_preprocess: Listed[PreprocessStep] | None = key("Replaces `data.preprocess` for evaluation. `[]` is none.")
    parallel_preprocess: bool | None = key(
        "Runs your own preprocess functions on all CPUs. Only for those that remember nothing between records."
    )
    system_prompt: str | None = key("A system turn for chats that have none, or a first paragraph for text.")
    layout: Annotated[str, one_of(*LAYOUTS)] | None = key("How a prompt and its answer are laid out for the model.")
    holdout: Holdout | None = key("A share below 1, or a number, of training rows to evaluate on instead.")
    long_rows: Annotated[str, one_of("truncate", "drop")] | None = key(
        "What becomes of a row over `training.max_length`. It is truncated unless you say `drop`."
    )
    streaming: bool | None = key("Reads the data while training goes on, as an endless stream.")
    shuffle_buffer: Count | None = key("How many rows of a stream each rank shuffles at a time: 2,000 unless set.")
    labels: Listed[str] | None = key("The labels of `task: classification`, in order. By default, those in the data.")
    show_samples: CountFromZero | None = key("How many examples `plan` and the job show as the model will see them.")

    @property
    def options(self) -> dict[str, Any]:
        """What is set, other than the sources."""
        return {name: value for name, value in vars(self).items() if value is not None and name not in _SETS}

    @property
    def inputs(self) -> list[Source]:
        """What the task works through."""
        return self.train or self.prompts


class Trainer(Section):
    class_: CodeReference | None = key("Your subclass of the task's trainer, as `file.py:name` or `module:name`.")
    callbacks: Listed[FunctionWithArguments] = key(
        "Your trainer callbacks: each a name, or a mapping of `name` and its arguments.", factory=list
    )
    collator: CodeReference | None = key("Your data collator, as `file.py:name` or `module:name`.")
    loss: CodeReference | None = key("Your loss function, as `file.py:name` or `module:name`.")


class Iterative(Section):
    rounds: Count | None = key("How many times to generate, score and train: 3 unless set.")
    generations: Count | None = key("How many answers a round generates for each prompt: 4 unless set.")
    keep: Count | None = key("How many of each prompt's best answers are trained on: 1 unless set.")
    prompts: Count | None = key("How many prompts a round takes. By default, all of them.")
    min_reward: Number | None = key("An answer with a lower reward is never kept.")
    generation: PassedOn | None = key("Arguments of transformers' `generate`, for the rounds.")


class Resources(Section):
    nodes: Count | None = key("The number of nodes.")
    gpus_per_node: CountFromZero | None = key("One rank runs on each GPU. With 0, one runs on each node.")
    gpus: CountFromZero | None = key("The total number of GPUs instead, split by the profile's `gpus_per_node`.")
    gpu_type: Word | None = key("The type of GPU, as SLURM names it.")
    time: TimeLimit | None = key("The limit of one job, like `12h` or `2-00:00:00`. A run goes on across limits.")
    time_min: TimeLimit | None = key("Lets the job start in a gap of the schedule that is at least this long.")
    partition: Words | None = key("A partition, or a list of them, as for `sbatch`.")
    account: Word | None = key("The account to charge, as for `sbatch`.")
    qos: Word | None = key("The quality of service, as for `sbatch`.")
    cpus_per_gpu: Count | None = key("CPUs for each rank. By default, the GPUs' share of the node.")
    memory: Memory | None = key("Memory for each node, like `64G`; 0 is all of it. By default, the GPUs' share.")
    constraint: str | None = key("Features that the nodes must have, as for `sbatch`.")
    exclude: Words | None = key("Nodes to keep off, as for `sbatch`.")
    sbatch: Keyed[LongOption, OptionValue] = key(
        "Any other long options of `sbatch`, as `{reservation: lab, exclusive: true}`.", factory=dict
    )
    srun: Keyed[LongOption, OptionValue] = key("Any other long options of the ranks' `srun`.", factory=dict)


class EarlyStopping(Section):
    patience: Count | None = key("How many evaluations in a row may fail to beat the best score.")
    min_delta: Number | None = key("By how much a score must beat the best, to count: 0 unless set.")

    @model_validator(mode="after")
    def _require_patience(self) -> "EarlyStopping":
        if self.patience is None:
            raise Invalid("lacks patience", "add the number of evaluations to wait for a better score")
        return self


def _patience_alone(patience: int) -> EarlyStopping:
    return EarlyStopping(patience=patience)


def _lm_eval_arguments(written: Any) -> Any:
    if not isinstance(written, dict):
        written = {"tasks": written}
    if "tasks" not in written:
        raise Invalid("lacks tasks", "write lm_eval: {tasks: [hellaswag], limit: 500}, for example")
    tasks = written["tasks"]
    if not isinstance(tasks, list):
        tasks = [tasks]
    if not all(isinstance(task, str) for task in tasks):
        raise Invalid("must name its tasks", "write lm_eval: [hellaswag, arc_easy], for example")
    return written | {"tasks": [str(task) for task in tasks if not is_null(task)]}


LmEval = Annotated[PassedOn, BeforeValidator(_lm_eval_arguments, json_schema_input_type=Listed[str] | PassedOn)]


class Evaluation(Section):
    slurm_eval: bool | None = key(
        "`true` evaluates each checkpoint in a job of its own, and `false` inside the training job. It is `true` "
        "unless jobs may not submit jobs."
    )
    metrics: Metrics = key(
        "The scores to compute: built in, or `file.py:function`. Each task has its own default.", factory=list
    )
    best: str | None = key("The score that picks the best checkpoint. By default, the first metric of the first set.")
    resources: Resources = key(
        "What an evaluation job asks for. It inherits only `account`, `partition`, `qos` and `gpu_type` from training.",
        factory=Resources,
    )
    higher_is_better: bool | None = key("For a `best` that is your own or a benchmark's. By default its name decides.")
    baseline: bool | None = key("Also evaluates the model before training, as step 0, which is never the best.")
    max_samples: Count | None = key("Evaluates a seeded random part of each set, of this many rows.")
    checkpoints_per_job: Count | None = key("How many waiting checkpoints one job takes: 1 unless set.")
    python: str | None = key("Another Python for the evaluation jobs.")
    generation: PassedOn | None = key("Arguments of transformers' `generate`. By default it is greedy.")
    samples: CountFromZero | None = key("How many generations of each set are kept with the scores: 20 unless set.")
    lm_eval: LmEval | None = key("Tasks of lm-eval, or a mapping of `tasks` and other arguments of `simple_evaluate`.")
    commands: Keyed[Annotated[str, matching(r"[^/]+", "a name", "leave out the /")], str] = key(
        "Your own commands that score a checkpoint, each under a name.", factory=dict
    )
    early_stopping: MappingOr[EarlyStopping, Annotated[EarlyStopping, ValidateAs(Count, _patience_alone)]] | None = key(
        "Stops training when the best score no longer improves. A number alone is the patience."
    )
    only: bool | None = key("Evaluates the model as step 0, and trains nothing.")


class Recovery(Section):
    max_restarts: CountFromZero | None = key(
        "How many passing faults in a row, with no new checkpoint between them, are retried: 3 unless set."
    )
    hang_timeout: Duration | None = key(
        "The longest time without progress, or `off`. By default it follows the run's pace, from `15m`."
    )
    startup_timeout: Duration | None = key("The same through the first step: `30m`, or `hang_timeout` if longer.")
    save_timeout: Duration | None = key("The same while saving: `30m`, or `hang_timeout` if longer.")
    eval_timeout: Duration | None = key("The same while evaluating: `30m`, or `hang_timeout` if longer.")
    save_before_limit: Duration | None = key("Asks for a save at least this long before a time limit.")
    save_every: Duration | None = key(
        "Also saves after this long without a checkpoint, or `off`. By default, saving gets 1% of the time."
    )
    chain: Annotated[int, Field(ge=1, le=100)] = key(
        "How many jobs are queued ahead, where a job can neither requeue nor submit.", 4
    )


class Checkpoints(Section):
    milestone_steps: Count | None = key("Keeps every checkpoint whose step is a multiple of this, whatever the limit.")
    limit: Count | None = key("How many checkpoints to keep, as `training.save_total_limit` says for a built-in task.")


class Code(Section):
    root: str | None = key("The folder whose files the job gets. By default, the repository that holds the program.")
    exclude: Listed[str] = key(
        "Patterns of files to leave out of the snapshot, beside those git ignores.", factory=list
    )
    max_size_mb: Count = key("A larger snapshot is refused.", 100)


class Budget(Section):
    gpu_hours: Positive | None = key("The run saves and stops before it has used more, its evaluations included.")


class Notify(Section):
    mail: Words | None = key("Addresses that SLURM mails once the run has ended.")
    command: str | None = key("A shell command that runs once the run has ended, with `JOBCTL_MESSAGE` set.")


class Service(Section):
    command: str = key("The line that starts the server on each of its nodes. `{port}` and `{host}` are filled in.", "")
    nodes: Count = key("How many more nodes the training job takes for it.", 1)
    gpus: Count | None = key("In a run on one node: that many more GPUs of that node, in place of `nodes`.")
    health: Annotated[str, matching(r"/[!-~]*|port", "a path", "write it like /health, or write port")] = key(
        "Training starts when this path answers, or with `port` when the port is open.", "/health"
    )
    timeout: TimeLimit = key("How long the server may take to start.", "00:20:00")


class Halving(Section):
    metric: str | None = key("The score that the runs are judged by. By default, `evaluation.best`.")
    min_steps: Count | None = key(
        "The step of the first rung. By default, the run's length divided by `factor` squared."
    )
    factor: Annotated[int, Field(ge=2)] = key("One run in this many goes on from each rung to the next.", 3)


def _halving_if(is_on: bool) -> Halving | None:
    return Halving() if is_on else None


class Sweep(Section):
    # sweeps.py reads the first four from the document, since each of their values keeps its line.
    grid: dict[str, Any] | None = key("A list of values for each key. There is a run for every combination.")
    variants: list[dict[str, Any]] | None = key("A list of sets of keys. There is a run for each set.")
    random: dict[str, Any] | None = key(
        "`count` draws of each key: from a list, or from `uniform`, `log_uniform` or `integer`."
    )
    seeds: int | list[int] | None = key("A list of seeds, or a count of them. There is a run for each.")
    max_parallel: Count | None = key("How many runs train at once.")
    halving: MappingOr[Halving, Annotated[Halving | None, ValidateAs(bool, _halving_if)]] | None = key(
        "Stops the runs that score worst early on. `true` takes the defaults."
    )
    gpu_hours: Positive | None = key("A budget for the whole sweep, divided equally among its runs.")
    seed: CountFromZero = key("The seed of the random draws, and of halving's order.", 0)


ModuleName = Annotated[str, matching(r"\w+(\.\w+)*", "a module's name", "write it like pkg.train")]
ServiceName = Annotated[str, matching(r"[A-Za-z]\w*", "a name", "use letters, digits and _")]


class Experiment(Section):
    name: str = key("Any text. By default, the file's name.", "")
    tags: Listed[RunTag] = key("Words to find the run by, in `status --tag` and `usage --by tag`.", factory=list)
    task: Task | None = key("What to run. It is `script` if you name a program of your own, and else `sft`.")
    command: CommandLine = key("Your own command, as one line or as a list of words.", factory=list)
    script: str | None = key("Your own program, which runs on every rank.")
    module: ModuleName | None = key("Your own program, as for `python -m`.")
    args: Arguments = key("Your program's arguments: a list, or a mapping of flags to values.", factory=list)
    args_style: Annotated[str, one_of("flags", "hf", "hydra")] | None = key(
        "How a mapping of `args` is spelt: as `flags`, for `HfArgumentParser` or for Hydra. By default the program's "
        "source decides."
    )
    launcher: Annotated[str, one_of("srun", "own", "torchrun", "accelerate", "sbatch", "none")] | None = key(
        "`srun` (or `none`) runs the program once for each GPU, and `own` once on each node. `torchrun` and "
        "`accelerate` start that launcher for it. `sbatch` runs `script` as a batch script. By default it is `own` "
        "for a command that starts its own ranks, and else `srun`."
    )
    attach: bool | None = key("`false` keeps jobctl's import hook out of your program.")
    model: Model = key("The model to train or to generate with.", factory=Model)
    start_from: str | None = key("Starts from another run's weights and optimizer: `RUN`, `RUN@best` or `RUN@STEP`.")
    data: Data = key("The data, and how it is read.", factory=Data)
    training: PassedOn = key(
        "Arguments of the task's trainer, and jobctl's `global_batch_size` and `regroup`.", factory=dict
    )
    deepspeed: PresetOrConfig = key("A preset such as `zero2`, the path of a DeepSpeed config, or the config.", "none")
    accelerate: PathOrConfig | None = key("The path of an accelerate config, or the config, in place of `deepspeed`.")
    trainer: Trainer = key("Your own parts of a built-in task's trainer.", factory=Trainer)
    rewards: Listed[FunctionWithArguments] = key(
        "Reward functions: each a name, or a mapping of `name`, `weight` and its arguments.", factory=list
    )
    iterative: Iterative = key("The rounds of `task: iterative_sft`.", factory=Iterative)
    generation: PassedOn = key(
        "For `task: generate`: arguments of transformers' `generate`, and `batch_size` and `seed`.", factory=dict
    )
    output: str | None = key("For `task: generate`: a file that gets a copy of the answers.")
    resources: Resources = key(
        "What the training job asks of SLURM. The profile fills in the rest, and else it is one GPU.", factory=Resources
    )
    evaluation: Evaluation = key("How checkpoints are scored.", factory=Evaluation)
    recovery: Recovery = key("When to save for safety, and when to restart.", factory=Recovery)
    checkpoints: Checkpoints = key("Which checkpoints stay.", factory=Checkpoints)
    code: Code = key("The snapshot of your project that the job runs in.", factory=Code)
    env: Variables = key("Environment variables for the ranks. Every value is text.", factory=dict)
    secrets: Listed[VariableName] = key(
        "Variables that the job needs, and whose values are never written down.", factory=list
    )
    cluster: str | None = key("The cluster's profile, by name or path. By default, that in `JOBCTL_CLUSTER`.")
    backend: Annotated[str, one_of("sbatch", "submitit", "local")] = key(
        "What submits the job. `local` runs it on this machine.", "sbatch"
    )
    budget: Budget = key("The most that the run may cost.", factory=Budget)
    notify: Notify = key("How you are told that the run has ended.", factory=Notify)
    services: Keyed[ServiceName, Service] = key(
        "Servers that run beside training, such as vLLM, each under a name.", factory=dict
    )
    # A file with either stands for several runs, none of which has them.
    sweep: Sweep | None = key("Makes several runs, which differ in the keys that it names.")
    stages: dict[str, Any] | None = key(
        "Makes a pipeline: a mapping of names to experiments, each over the rest of this file."
    )

    @property
    def parent(self) -> RunCheckpoint | None:
        """The other run's checkpoint that this one begins with."""
        if self.start_from is not None:
            return RunCheckpoint.parse(self.start_from)
        location = self.model.location
        return location if isinstance(location, RunCheckpoint) else None
