"""The estimate for one experiment, as `plan` prints it and `submit` stores it."""

import math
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
    duration,
    history,
    memory,
    remarks,
    sampling,
    saving,
    site,
    states,
    workload,
)
from jobctl.login.estimate import NoEstimate as NoEstimate
from jobctl.login.estimate.duration import Range
from jobctl.login.estimate.history import Basis
from jobctl.login.estimate.memory import Memory
from jobctl.login.estimate.training import Training
from jobctl.login.estimate.workload import Workload

_USUAL_NODE_SIZE = 4
_GENERATING_SPREAD = (1 / 4, 2.0)  # nobody knows how long the generations will be


class Remedy(NamedTuple):
    lines: list[str]  # YAML, to merge into the experiment
    overrides: list[str]  # the same, for the command line
    gpu_memory_gib: float
    host_memory_gib: float
    gpu_hours: Range | None


class Estimate(NamedTuple):
    """What cannot be known is None."""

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
        found: Json = as_json(self)
        return found


def as_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: as_json(part) for name, part in value._asdict().items()}
    return [as_json(part) for part in value] if isinstance(value, list) else value


def of(loaded: LoadedExperiment, spec: JobSpec, model_config: Json | None, home: Path, hub: Hub) -> Estimate:
    if spec.task == SCRIPT_TASK:
        raise NoEstimate("jobctl cannot know what a script trains")
    if not isinstance(model_config, dict):
        raise NoEstimate("the model's config.json could not be read")
    return _Estimator(loaded, spec, model_config, home, hub).estimate()


class _Estimator:
    """Holds what stays the same while a remedy is sought: the site, the data and the earlier runs."""

    def __init__(self, loaded: LoadedExperiment, spec: JobSpec, config: Json, home: Path, hub: Hub) -> None:
        self.loaded, self.spec, self.hub = loaded, spec, hub
        self.site = site.of(loaded, spec, home)
        self.capacity_gib = self.site.gpu.memory_gib if self.site.gpu else None
        self.training = arguments.training_of(spec, config, on_gpu=self.site.on_gpu)
        # A profile may name GPUs and still train on CPUs, where what is saved is float32.
        self.saved = arguments.training_of(spec, config, on_gpu=False) if spec.device == "cpu" else self.training
        self.samples = self._samples(spec.train_data, evaluating=False)
        packs = spec.task == "pretrain" or (spec.task == "sft" and bool(spec.training.get("packing")))
        weights = [source.options.get("weight", 0) for source in spec.train_data]
        self.work = workload.of(spec, self.training, self.samples, weights, packs=packs)
        self.evaluated = self._evaluated()
        self.correction = history.correction(self.site.seen, self._basis(self.training))

    def estimate(self) -> Estimate:
        spec, training, gpu = self.spec, self.training, self.site.gpu
        parts, (steps, epoch_steps) = self._memory(training), workload.steps(spec, training, self.work.examples)
        step_s, wall_s, gpu_hours = self._times(training) if self.work.lengths else (None, None, None)
        needs_more = self.capacity_gib is not None and parts.total_gib > self.capacity_gib
        may_fit = self.capacity_gib is None or (gpu and needs_more and parts.total_gib <= (gpu.or_memory_gib or 0))
        every_s = spec.recovery.save_every_s
        long = bool(every_s and (wall_s.high > every_s if wall_s else self.site.on_gpu))
        disk = saving.disk_bytes(spec, self.saved, steps, epoch_steps, long)
        return Estimate(
            architecture=training.model.architecture,
            parameters=training.model.parameters,
            trained_parameters=training.trained,
            gpu=gpu.name if gpu else None,
            gpus=spec.train.gpus,
            gpu_capacity_gib=self.capacity_gib,
            gpu_memory_gib=parts.total_gib,
            gpu_memory_parts_gib=parts,
            fits=None if may_fit else not needs_more,
            host_memory_gib=memory.on_host_gib(training) if self.site.on_gpu else memory.on_cpus_gib(training, parts),
            checkpoint_gib=states.checkpoint_bytes(self.saved, resumable=not spec.saving.weights_only) / GIB,
            disk_gib=None if disk is None else disk / GIB,
            steps=steps,
            step_s=step_s,
            wall_time_s=wall_s,
            gpu_hours=gpu_hours,
            remedy=self._remedy() if needs_more else None,
            corrected_from_runs=self.correction.runs if self.correction else 0,
            warnings=remarks.warnings(spec, self.site, training, parts.total_gib),
            assumptions=[
                *remarks.on_the_method(spec, self.site, training),
                remarks.on_the_data(spec, self.samples, self.work),
                *remarks.on_the_time(spec, self.site, training, wall_s, len(self.evaluated)),
            ],
            basis=self._basis(training),
        )

    def _samples(self, sources: list[DataSource], *, evaluating: bool) -> list[sampling.Sample | None]:
        vocabulary = self.training.model.vocabulary
        return [sampling.of(source, self.spec, vocabulary, self.hub, evaluating=evaluating) for source in sources]

    def _evaluated(self) -> list[Workload]:
        """The sets whose size is known."""
        spec, sets = self.spec, []
        for sources in spec.eval_data.values() if spec.evaluating else ():
            if all(samples := self._samples(sources, evaluating=True)):
                sets.append(workload.of(spec, self.training, samples, [0], packs=spec.task == "pretrain"))
        if spec.evaluating and (held := spec.data.get("holdout")) and self.work.examples:
            sets.append(self.work._replace(examples=held if held >= 1 else held * self.work.examples))
        return sets

    def _basis(self, training: Training) -> Basis:
        adapted = f"lora{training.quantized_bits or ''}" if training.adapter else "full"
        spec, work = self.spec, self.work
        streamed = spec.task == "pretrain" or spec.data.get("streaming")
        return Basis(
            place=self.site.place,
            method=" ".join([spec.task, training.model.architecture, adapted, training.sharding]),
            parameters=training.model.parameters,
            gpu_memory_gib=memory.on_gpu(training, work.longest, self.capacity_gib).total_gib,
            step_s=self._step_s(training),
            startup_s=duration.startup_s(training, 0 if streamed else (work.examples or 0) * (work.mean_tokens or 0)),
        )

    def _step_s(self, training: Training) -> float:
        return duration.step_s(self.spec, training, self.work, self.site.timed_as, self.site.network_gbit)

    def _memory(self, training: Training) -> Memory:
        parts = memory.on_gpu(training, self.work.longest, self.capacity_gib)
        if not self.correction or (training.sharding, training.adapter) != (
            self.training.sharding,
            self.training.adapter,
        ):
            return parts
        added_gib = self.correction.memory_gib(parts.total_gib, self.capacity_gib) - parts.total_gib
        return parts._replace(overhead=parts.overhead + added_gib - 1e-9)  # so that a full GPU still fits

    def _times(self, training: Training) -> tuple[float | None, Range | None, Range | None]:
        """A step, the run, and the GPU-hours."""
        spec, correction, basis = self.spec, self.correction, self._basis(training)
        factor = (correction and correction.step_factor) or (1 if self.site.is_timed else None)
        steps, epoch_steps = workload.steps(spec, training, self.work.examples)
        if factor is None or steps is None:
            return factor and factor * basis.step_s, None, None
        step_s = factor * basis.step_s
        startup_s = max(1, basis.startup_s + (correction.startup_added_s if correction else 0))
        wall_s = startup_s + steps * step_s + duration.saves_s(spec, training, steps, epoch_steps, steps * step_s)
        count, in_jobs_gpu_s = duration.evaluations(spec, steps, epoch_steps), 0.0
        each_s = factor * sum(
            duration.evaluation_s(spec, training, each, self.site.timed_as) for each in self.evaluated
        )
        if spec.evaluating and spec.evaluating.in_own_job and spec.eval:
            loading_s = min(startup_s, duration.startup_s(training))
            in_jobs_gpu_s = count * (loading_s + each_s / spec.eval.ranks) * self.site.charged_for(spec.eval)
        else:
            wall_s += count * each_s / training.ranks
        gpus = self.site.charged_gpus(
            training.nodes + spec.train.service_nodes, training.ranks_per_node if spec.train.gpus else 0
        )
        spread = (correction and correction.spread) or (_GENERATING_SPREAD if training.generated else duration.SPREAD)
        return step_s, Range.around(wall_s, spread), Range.around((wall_s * gpus + in_jobs_gpu_s) / 3600, spread)

    def _remedy(self) -> Remedy | None:
        from jobctl.login.estimate import changes, search

        def fits(training: Training) -> bool:
            sharded_by_unsloth = self.spec.model.get("unsloth") and training.stage == 3
            return not sharded_by_unsloth and self._memory(training).total_gib <= memory.SAFE_SHARE * (
                self.capacity_gib or 0
            )

        old = self.training
        node_size = max(old.ranks_per_node, self.site.node_size or (_USUAL_NODE_SIZE if old.nodes == 1 else 0))
        if (new := search.remedy(old, node_size, fits, self._step_s)) is None:
            return None
        changed, host_gib = changes.between(old, new, self.loaded.findings.root), memory.on_host_gib(new)
        if host_gib > (self.site.host_gib or (host_gib if not new.offloads_optimizer else 0)):
            changed["resources.memory"] = f"{math.ceil(host_gib / 10) * 10}G"
        gpu_hours = self._times(new)[2] if self.work.lengths else None
        lines, overrides = changes.as_lines(changed), changes.as_overrides(changed)
        return Remedy(lines, overrides, self._memory(new).total_gib, host_gib, gpu_hours)
