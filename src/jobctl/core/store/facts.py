"""Everything that a run's state is derived from, read in one go."""

import os
from dataclasses import dataclass

from jobctl.core.store import attempts, checkpoints, evaluations, files, hub_commits, jobs, requests, spec
from jobctl.core.store.attempts import Progress
from jobctl.core.store.evaluations import Ranking
from jobctl.core.store.jobs import Job
from jobctl.core.store.run import Run


@dataclass(frozen=True)
class Facts:
    run: Run
    launch: int
    spec: spec.JobSpec
    jobs: list[Job]
    outcome: attempts.Outcome | None
    requests: set[str]
    attempts: list[attempts.Attempt]
    progress: Progress | None
    checkpoints: list[checkpoints.Checkpoint]
    evaluations: list[evaluations.Evaluation]
    has_model: bool
    ranking: Ranking | None
    launch_record: files.Json
    damage: str | None = None  # if set, only the jobs are known
    is_private: bool = False  # the record is whole, but a colleague's

    @property
    def cancel_requested(self) -> bool:
        return requests.cancel(self.launch) in self.requests

    def commit_of(self, repository: hub_commits.Repository) -> str | None:
        """None for what is not on the hub, or was never found there."""
        if not repository.name or os.path.isabs(repository.name):
            return None
        if not repository.may_move:
            return repository.revision
        return hub_commits.recorded(self.run, self.launch, self.spec, repository)

    @property
    def training_jobs(self) -> list[Job]:
        """Those of the current launch."""
        return [job for job in self.jobs if job.submission.step is None and job.submission.launch == self.launch]


def read(run: Run, known_jobs: list[Job] | None = None) -> Facts:
    """Raises Damaged, or one of files.MISREAD, unless the record is whole."""
    if run.is_guessed:
        raise files.damaged(f"{run.dir / 'run.json'} is damaged")
    launch = run.last_launch()
    # The outcome is read before what it sums up, so a finished run never lacks its last checkpoint.
    outcome = attempts.read_outcome(run, launch)
    started = attempts.read_all(run)
    progress = (attempts.read_progress(run, attempt.number) for attempt in reversed(started))
    own = spec.read(run, launch)
    try:
        saved, has_model = checkpoints.read_all(run), bool(files.names_in(run.model_dir))
    except PermissionError:  # a colleague's scratch
        saved, has_model = [], False
    return Facts(
        run=run,
        launch=launch,
        spec=own,
        jobs=jobs.read_all(run) if known_jobs is None else known_jobs,
        outcome=outcome,
        requests=requests.pending(run),
        attempts=started,
        progress=next(filter(None, progress), None),
        checkpoints=saved,
        evaluations=evaluations.read_all(run),
        has_model=has_model,
        ranking=evaluations.read_ranking(run, launch, own.evaluating),
        launch_record=run.read_launch(launch),
    )


def of_damaged(run: Run, known_jobs: list[Job], damage: str, *, is_private: bool) -> Facts:
    return Facts(
        run=run,
        launch=run.last_launch(),
        spec=spec.blank(run.identity.name),
        jobs=known_jobs,
        outcome=None,
        requests=requests.pending(run),
        attempts=[],
        progress=None,
        checkpoints=[],
        evaluations=[],
        has_model=False,
        ranking=None,
        launch_record={},
        damage=damage,
        is_private=is_private,
    )
