"""A run as it stands now."""

from dataclasses import dataclass
from pathlib import Path

from jobctl.core.state import evaluating, job_state, training
from jobctl.core.state.job_state import OVER, JobState, QueueAnswer
from jobctl.core.store import checkpoints, files
from jobctl.core.store.facts import Facts


@dataclass(frozen=True)
class RunState:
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
        facts, rule, outstanding = self.facts, self.facts.spec.evaluating, self.evaluations.outstanding
        if self.training.state != "completed":
            return None
        if rule and rule.best_is_model and (self.best_step is not None or outstanding):
            saved = [each.step for each in facts.checkpoints if each.step == self.best_step]
            return checkpoints.path(facts.run, saved[0]) if saved and not outstanding else None
        return facts.run.model_dir if facts.has_model else None

    @property
    def is_done(self) -> bool:
        """Completed, and with no evaluation to come."""
        return self.training.state == "completed" and not self.evaluations.outstanding

    @property
    def has_ended(self) -> bool:
        """No more training will come, unless the user resumes it."""
        return self.training.state not in training.ACTIVE

    @property
    def settled(self) -> bool:
        return self.has_ended and not (self.live_jobs or self.evaluations.outstanding)

    def require_whole(self) -> "RunState":
        if self.facts.damage:
            raise files.damaged(self.facts.damage)
        return self


def derive(
    facts: Facts, queue_answers: dict[str, QueueAnswer], now: float, outage: str | None, accounts_outage: str | None
) -> RunState:
    """`sightings` are by the job's name."""
    job_states = {job.key: job_state.of(job, queue_answers.get(job.submission.name), now) for job in facts.jobs}
    state = training.derive(facts, job_states)
    still_working = any(job_states[job.key].phase != OVER for job in facts.training_jobs)
    evaluations = evaluating.derive(facts, job_states, still_working)
    best = evaluating.best_step(evaluations.all, facts.ranking)
    return RunState(facts, job_states, state, evaluations, best, outage, accounts_outage)
