"""A run as it stands now. Whether a run has ended, in each sense of the word, is decided here."""

from dataclasses import dataclass
from pathlib import Path

from jobctl.core.state import evaluating, job_state, training
from jobctl.core.state.job_state import OVER, JobState, QueueAnswer
from jobctl.core.store import checkpoints, files
from jobctl.core.store.facts import Facts


@dataclass(frozen=True)
class RunState:
    """A run's facts, with the state of its jobs, its training and its evaluations."""

    facts: Facts
    job_states: dict[str, JobState]  # by the job's key
    training: training.Training
    evaluations: evaluating.Evaluations
    best_step: int | None
    outage: str | None  # squeue's complaint, if it did not answer
    accounts_outage: str | None  # sacct's
    held_up: bool = False  # something is due that SLURM was too silent to take

    @property
    def staleness(self) -> str | None:
        """Why this is only the last known state."""
        return self.outage or self.accounts_outage

    @property
    def live_jobs(self) -> list[JobState]:
        return [job for job in self.job_states.values() if job.phase != OVER]

    @property
    def model_dir(self) -> Path | None:
        """The result of a completed run: its last weights, or its best checkpoint once that is known."""
        if not self.has_completed:
            return None
        facts = self.facts
        if facts.spec.best_is_model:
            if self.evaluations.outstanding:
                return None
            if self.best_step is not None:
                return self._best_checkpoint_dir(self.best_step)
        if facts.has_model:
            return facts.run.model_dir
        return None

    def _best_checkpoint_dir(self, step: int) -> Path | None:
        if self.facts.checkpoint_at(step) is None:
            return None
        return checkpoints.path(self.facts.run, step)

    @property
    def has_completed(self) -> bool:
        """Training has reached its end. Evaluations may still follow."""
        return self.training.state == "completed"

    @property
    def is_done(self) -> bool:
        """Completed, and with no evaluation to come."""
        return self.has_completed and not self.evaluations.outstanding

    @property
    def has_ended(self) -> bool:
        """No more training will come, unless the user resumes it."""
        return training.is_ending(self.training.state)

    @property
    def settled(self) -> bool:
        """Training has ended, and no job or evaluation is left."""
        return self.has_ended and not self.live_jobs and not self.evaluations.outstanding

    @property
    def is_final(self) -> bool:
        """Settled, with every job accounted: its cost and outcome change only by a new launch or a new job."""
        facts = self.facts
        if facts.damage or any(job.submission.is_rebuilt for job in facts.jobs):
            return False
        if not facts.training_jobs:  # a launch that waits for its job can be cancelled with no trace among the jobs
            return False
        return self.settled and all(job.is_final for job in facts.jobs)

    def require_whole(self) -> "RunState":
        if self.facts.damage:
            raise files.damaged(self.facts.damage)
        return self


def derive(
    facts: Facts, queue_answers: dict[str, QueueAnswer], now: float, outage: str | None, accounts_outage: str | None
) -> RunState:
    """`queue_answers` are by the job's name."""
    job_states = {}
    for job in facts.jobs:
        job_states[job.key] = job_state.derive(job, queue_answers.get(job.submission.name), now)
    training_state = training.derive(facts, job_states)
    training_active = any(job_states[job.key].phase != OVER for job in facts.training_jobs)
    evaluations = evaluating.derive(facts, job_states, training_active)
    best_step = evaluating.best_step(evaluations.all, facts.ranking)
    return RunState(facts, job_states, training_state, evaluations, best_step, outage, accounts_outage)
