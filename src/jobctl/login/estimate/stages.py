"""What a pipeline's earlier stages tell of a model, or of data, that is not there yet."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jobctl.core.store.files import Json
from jobctl.core.store.run import Run
from jobctl.core.store.spec import DataSource, JobSpec
from jobctl.login.config.load import LoadedExperiment
from jobctl.login.estimate.arguments import DEFAULT_NEW_TOKENS, positive_number
from jobctl.login.estimate.sampling import Sample
from jobctl.login.estimate.training import Batch
from jobctl.login.estimate.workload import USUAL_GENERATED_SHARE

Sampler = Callable[[DataSource, JobSpec], Sample | None]


class EarlierStage(NamedTuple):
    run: Run  # where it will be
    spec: JobSpec
    model_config: Json | None

    def will_write(self, path: str) -> bool:
        return path.startswith((f"{self.run.dir}/", f"{self.run.storage}/"))


def model_config(loaded: LoadedExperiment, stages: Sequence[EarlierStage]) -> Json | None:
    """The config of the model that one of the stages will leave for this experiment."""
    parent = loaded.experiment.parent
    for stage in stages:
        is_parent = parent is not None and parent.run == stage.run.id
        if is_parent or stage.will_write(loaded.experiment.model.name or ""):
            return stage.model_config
    return None


def sample(source: DataSource, spec: JobSpec, stages: Sequence[EarlierStage], take: Sampler) -> Sample | None:
    """A sample of the source or, if a stage has yet to write it, one made from that stage's own data."""
    if source.files or not source.options.get("late"):
        return take(source, spec)
    writer = next((stage.spec for stage in stages if stage.will_write(source.name)), None)
    if writer is None:
        return None
    reader = writer if writer.generating else spec  # a script's data has no task to be read by
    samples = [sample(given, reader, stages, take) for given in writer.train_data]
    known = [part for part in samples if part]
    if not known or len(known) < len(samples):
        return None

    rows = source.fraction * sum(part.rows for part in known)
    lengths = max(known, key=lambda part: part.rows).lengths
    if writer.generating:
        most_tokens = positive_number(writer.generating.arguments, "max_new_tokens", DEFAULT_NEW_TOKENS)
        answer_tokens = USUAL_GENERATED_SHARE * most_tokens
        lengths = [_with_answer(prompt, answer_tokens, spec.task) for prompt in lengths]
    longest = Batch(max(row.length for row in lengths), max(row.source_length for row in lengths))
    return Sample(math.ceil(rows), lengths, longest, "stage")


def _with_answer(prompt: Batch, answer_tokens: float, task: str) -> Batch:
    if task == "seq2seq":
        return Batch(answer_tokens, prompt.length)
    return Batch(prompt.length + answer_tokens)
