"""The estimate for one experiment, as `plan` prints it and `submit` stores it."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jobctl.core.catalog import SCRIPT_TASK
from jobctl.core.hub import Hub
from jobctl.core.store.files import Json
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.estimate import (
    GIB,
    arguments,
    changes,
    duration,
    history,
    memory,
    regrouping,
    remarks,
    sampling,
    saving,
    search,
    site,
    stages,
    states,
    workload,
)
from jobctl.login.estimate import NoEstimate as NoEstimate
from jobctl.login.estimate.duration import Range
from jobctl.login.estimate.history import Basis
from jobctl.login.estimate.memory import Memory
from jobctl.login.estimate.stages import EarlierStage
from jobctl.login.estimate.traced import Tracer
from jobctl.login.estimate.training import Training
from jobctl.login.estimate.workload import Workload

_USUAL_NODE_SIZE = 4
_GENERATING_SPREAD = (1 / 4, 2.0)  # nobody knows how long the generations will be
_UNWRITTEN_DATA_SPREAD = (1 / 10, 3.0)  # nor how much an earlier stage will write


class Remedy(NamedTuple):
    lines: list[str]  # YAML, to merge into the experiment
    overrides: list[str]  # the same, for the command line
    gpu_memory_gib: float
    host_memory_gib: float
    gpu_hours: Range | None


class Estimate(NamedTuple):
    """A run's needs. A figure that cannot be known is None."""

    architecture: str
    parameters: int
    trained_parameters: int
    gpu: str | None
    gpus: int
    gpu_capacity_gib: float | None
    gpu_memory_gib: float
    gpu_memory_parts_gib: Memory
    fits: bool | None
    host_memory_gib: float  # of a node
    checkpoint_gib: float
    disk_gib: float | None
    steps: int | None
    step_s: float | None
    wall_time_s: Range | None  # of training, without the queue
    gpu_hours: Range | None  # with the evaluation jobs
    remedy: Remedy | None
    corrected_from_runs: int
    warnings: list[str]
    assumptions: list[str]
    basis: Basis

    def to_json(self) -> Json:
        fields: Json = as_json(self)
        return fields


def as_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: as_json(part) for name, part in value._asdict().items()}
    if isinstance(value, list):
        return [as_json(part) for part in value]
    return value


class Lookups(NamedTuple):
    """Where an estimate finds what the experiment does not say."""

    home: Path
    hub: Hub
    tracer: Tracer
    stages: Sequence[EarlierStage] = ()


def estimate_run(loaded: LoadedExperiment, spec: JobSpec, model_config: Json | None, lookups: Lookups) -> Estimate:
    if spec.task == SCRIPT_TASK:
        raise NoEstimate("jobctl cannot know what a script trains")
    if not isinstance(model_config, dict):
        raise NoEstimate("the model's config.json could not be read")
    return _Estimator(loaded, spec, model_config, lookups).estimate()


class FailedWith(NamedTuple):
    """What jobctl had changed by the time that a run's last attempt ran out of memory."""

    micro_batch: int | None
    recomputes: bool


def remedy_after(
    failed: FailedWith, loaded: LoadedExperiment, spec: JobSpec, model_config: Json, lookups: Lookups
) -> Remedy | None:
    return _Estimator(loaded, spec, model_config, lookups).remedy_after(failed)


class _Times(NamedTuple):
    step_s: float | None = None
    wall_s: Range | None = None
    gpu_hours: Range | None = None


class _Estimator:
    """All that stays the same while a remedy is sought: the site, the data and the earlier runs."""

    def __init__(self, loaded: LoadedExperiment, spec: JobSpec, config: Json, lookups: Lookups) -> None:
        self.loaded = loaded
        self.spec = spec
        self.lookups = lookups
        self.site = site.describe(loaded, spec, lookups.home)
        self.capacity_gib = self.site.gpu.memory_gib if self.site.gpu else None
        self.image_tokens = sampling.image_tokens(spec, config)
        with_images = self.image_tokens > 0
        model = arguments.read_model(spec, config, lookups.tracer, with_images=with_images, on_gpu=self.site.on_gpu)
        training = arguments.read_training(spec, model, config, on_gpu=self.site.on_gpu)
        self.training = training._replace(layout=regrouping.layout(spec, training, with_images=with_images))
        self.training_as_saved = self.training
        if spec.device == "cpu":  # a profile may name GPUs and still train on CPUs, where what is saved is float32
            self.training_as_saved = arguments.read_training(spec, model, config, on_gpu=False)
        self.samples = self._samples(spec.train_data, evaluating=False)
        self.has_unwritten_data = any(sample and sample.extent == "stage" for sample in self.samples)
        packs = spec.task == "pretrain" or (spec.task == "sft" and bool(spec.training.get("packing")))
        weights = [source.options.get("weight", 0) for source in spec.train_data]
        self.work = workload.from_samples(spec, self.training, self.samples, weights, packs=packs)
        self.evaluation_sets = self._known_evaluation_sets()
        self.correction = history.correction(self.site.observations, self._basis(self.training))

    def estimate(self) -> Estimate:
        spec = self.spec
        training = self.training
        gpu_memory = self._memory(training)
        steps = workload.count_steps(spec, training, self.work.examples)
        times = self._times(training)
        remedy = None
        if self.capacity_gib is not None and gpu_memory.total_gib > self.capacity_gib:
            remedy = self._remedy()
        checkpoint_bytes = states.checkpoint_bytes(self.training_as_saved, resumable=not spec.saving.weights_only)
        return Estimate(
            architecture=training.model.architecture,
            parameters=training.model.parameters,
            trained_parameters=training.trained,
            gpu=self.site.gpu.name if self.site.gpu else None,
            gpus=spec.train.gpus,
            gpu_capacity_gib=self.capacity_gib,
            gpu_memory_gib=gpu_memory.total_gib,
            gpu_memory_parts_gib=gpu_memory,
            fits=self._fits(gpu_memory.total_gib),
            host_memory_gib=self._host_gib(gpu_memory),
            checkpoint_gib=checkpoint_bytes / GIB,
            disk_gib=self._disk_gib(steps, times.wall_s),
            steps=steps.total,
            step_s=times.step_s,
            wall_time_s=times.wall_s,
            gpu_hours=times.gpu_hours,
            remedy=remedy,
            corrected_from_runs=self.correction.runs if self.correction else 0,
            warnings=remarks.warnings(spec, self.site, training, gpu_memory.total_gib),
            assumptions=[
                *remarks.method_assumptions(spec, self.site, training),
                *remarks.model_assumptions(training.model, self.image_tokens),
                remarks.data_assumption(spec, self.samples, self.work),
                *remarks.time_assumptions(spec, self.site, training, times.wall_s, len(self.evaluation_sets)),
            ],
            basis=self._basis(training),
        )

    def remedy_after(self, failed: FailedWith) -> Remedy | None:
        """Whatever the formulas say of the GPU, it had no room for the run as it last was."""
        leanest = self.training._replace(
            batch_size=failed.micro_batch or self.training.batch_size,
            checkpointing=self.training.checkpointing or failed.recomputes,
        )
        too_much_gib = memory.on_gpu(leanest, self.work.longest, self.capacity_gib).total_gib
        self.capacity_gib = min(self.capacity_gib or math.inf, too_much_gib)
        self.correction = None  # which would count the same failure again
        return self._remedy()

    def _fits(self, needed_gib: float) -> bool | None:
        """Whether the run fits. None if the GPU is not known, or only the larger of two kinds would do."""
        gpu = self.site.gpu
        if gpu is None or gpu.memory_gib is None:
            return None
        if needed_gib <= gpu.memory_gib:
            return True
        if gpu.or_memory_gib and needed_gib <= gpu.or_memory_gib:
            return None
        return False

    def _host_gib(self, gpu_memory: Memory) -> float:
        if self.site.on_gpu:
            return memory.on_host_gib(self.training)
        return memory.on_cpus_gib(self.training, gpu_memory)

    def _disk_gib(self, steps: workload.Steps, wall_s: Range | None) -> float | None:
        if self.has_unwritten_data:  # a run is not to be refused for the saves of steps that were guessed
            steps = workload.count_steps(self.spec, self.training, None)
        every_s = self.spec.recovery.save_every_s
        if not every_s:
            saves_for_recovery = False
        elif wall_s:
            saves_for_recovery = wall_s.high > every_s
        else:
            saves_for_recovery = self.site.on_gpu
        disk_bytes = saving.disk_bytes(self.spec, self.training_as_saved, steps, saves_for_recovery=saves_for_recovery)
        if disk_bytes is None:
            return None
        return disk_bytes / GIB

    def _samples(self, sources: list[DataSource], *, evaluating: bool) -> list[sampling.Sample | None]:
        take = functools.partial(
            sampling.take,
            vocabulary=self.training.model.vocabulary,
            hub=self.lookups.hub,
            evaluating=evaluating,
            image_tokens=self.image_tokens,
        )
        return [stages.sample(source, self.spec, self.lookups.stages, take) for source in sources]

    def _known_evaluation_sets(self) -> list[Workload]:
        """The evaluation sets whose size is known."""
        spec = self.spec
        if not spec.evaluating:
            return []
        sets = []
        for sources in spec.eval_data.values():
            samples = self._samples(sources, evaluating=True)
            if all(samples):
                sets.append(workload.from_samples(spec, self.training, samples, [0], packs=spec.task == "pretrain"))
        holdout = spec.data.get("holdout")
        if holdout and self.work.examples:
            if holdout < 1:  # a share
                holdout *= self.work.examples
            sets.append(self.work._replace(examples=holdout))
        return sets

    def _basis(self, training: Training) -> Basis:
        tuning = "full"
        if training.adapter:
            tuning = f"lora{training.quantized_bits or ''}"
        is_streamed = self.spec.task == "pretrain" or self.spec.data.get("streaming")
        tokens_at_start = 0.0
        if not is_streamed:
            tokens_at_start = (self.work.examples or 0) * (self.work.mean_tokens or 0)
        return Basis(
            place=self.site.place,
            method=" ".join([self.spec.task, training.model.architecture, tuning, training.sharding]),
            parameters=training.model.parameters,
            gpu_memory_gib=memory.on_gpu(training, self.work.longest, self.capacity_gib).total_gib,
            step_s=self._step_s(training),
            startup_s=duration.startup_s(training, tokens_at_start),
        )

    def _step_s(self, training: Training) -> float:
        return duration.step_s(self.spec, training, self.work, self.site.timed_as, self.site.network_gbit)

    def _memory(self, training: Training) -> Memory:
        """The memory by the formulas, corrected by earlier runs if those trained in the same way."""
        parts = memory.on_gpu(training, self.work.longest, self.capacity_gib)
        is_same_method = training.sharding == self.training.sharding and training.adapter == self.training.adapter
        if not self.correction or not is_same_method:
            return parts
        added_gib = self.correction.memory_gib(parts.total_gib, self.capacity_gib) - parts.total_gib
        return parts._replace(overhead=parts.overhead + added_gib - 1e-9)  # so that a full GPU still fits

    def _time_factor(self) -> float | None:
        """The real time for each second by the formulas, or None if nothing tells the speed here."""
        if self.correction and self.correction.step_factor:
            return self.correction.step_factor
        if self.site.is_timed:
            return 1
        return None

    def _spread(self, training: Training) -> tuple[float, float]:
        if self.has_unwritten_data:
            return _UNWRITTEN_DATA_SPREAD
        if self.correction and self.correction.spread:
            return self.correction.spread
        if training.generated:
            return _GENERATING_SPREAD
        return duration.SPREAD

    def _times(self, training: Training) -> _Times:
        spec = self.spec
        factor = self._time_factor()
        if not self.work.lengths or factor is None:
            return _Times()
        basis = self._basis(training)
        step_s = factor * basis.step_s
        steps, epoch_steps = workload.count_steps(spec, training, self.work.examples)
        if steps is None:
            return _Times(step_s)

        startup_s = basis.startup_s
        if self.correction:
            startup_s += self.correction.startup_added_s
        startup_s = max(1, startup_s)
        training_s = steps * step_s
        wall_s = startup_s + training_s + duration.saves_s(spec, training, steps, epoch_steps, training_s)

        evaluations = duration.evaluation_count(spec, steps, epoch_steps)
        evaluation_gpu_s = factor * sum(
            duration.evaluation_s(spec, training, work, self.site.timed_as) for work in self.evaluation_sets
        )
        evaluation_jobs_gpu_s = 0.0
        if spec.evaluating and spec.evaluating.in_own_job and spec.eval:
            loading_s = min(startup_s, duration.startup_s(training))
            job_s = loading_s + evaluation_gpu_s / spec.eval.ranks
            job_gpus = self.site.charged_gpus(spec.eval.nodes, spec.eval.gpus_per_node)
            evaluation_jobs_gpu_s = evaluations * job_s * job_gpus
        else:
            wall_s += evaluations * evaluation_gpu_s / training.ranks

        gpus = 0
        if spec.train.gpus:
            gpus = self.site.charged_gpus(training.nodes + spec.train.service_nodes, training.ranks_per_node)
        gpu_hours = (wall_s * gpus + evaluation_jobs_gpu_s) / 3600
        spread = self._spread(training)
        return _Times(step_s, Range.around(wall_s, spread), Range.around(gpu_hours, spread))

    def _fits_safely(self, training: Training) -> bool:
        if self.spec.model.get("unsloth") and training.stage == 3:  # Unsloth cannot shard weights
            return False
        return self._memory(training).total_gib <= memory.SAFE_SHARE * (self.capacity_gib or 0)

    def _node_size(self) -> int:
        """The most GPUs of a node that a remedy may ask for."""
        if self.site.node_size:
            return max(self.training.ranks_per_node, self.site.node_size)
        if self.training.nodes == 1:
            return max(self.training.ranks_per_node, _USUAL_NODE_SIZE)
        return self.training.ranks_per_node

    def _remedy(self) -> Remedy | None:
        fitting = search.remedy(self.training, self._node_size(), self._fits_safely, self._step_s)
        if fitting is None:
            return None
        changed = changes.between(self.training, fitting, self.loaded.findings.root)
        host_gib = memory.on_host_gib(fitting)
        if self.site.host_gib:
            needs_more_host_memory = host_gib > self.site.host_gib
        else:
            needs_more_host_memory = fitting.offloads_optimizer
        if needs_more_host_memory:
            changed["resources.memory"] = f"{math.ceil(host_gib / 10) * 10}G"
        return Remedy(
            lines=changes.as_yaml_lines(changed),
            overrides=changes.as_overrides(changed),
            gpu_memory_gib=self._memory(fitting).total_gib,
            host_memory_gib=host_gib,
            gpu_hours=self._times(fitting).gpu_hours,
        )
