"""Everything that a run's state is derived from, read in one go."""

from dataclasses import dataclass

from jobctl.core.locations import is_on_hub
from jobctl.core.store import attempts, checkpoints, evaluations, files, hub_commits, jobs, requests, spec
from jobctl.core.store.attempts import Progress
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.evaluations import Evaluation, Ranking
from jobctl.core.store.jobs import Job
from jobctl.core.store.run import IDENTITY_FILE, Run


@dataclass(frozen=True)
class Facts:
    """All that a run's files say, before SLURM is asked."""

    run: Run
    launch: int
    spec: spec.JobSpec
    jobs: list[Job]
    outcome: attempts.Outcome | None
    requests: set[str]
    attempts: list[attempts.Attempt]
    progress: Progress | None
    checkpoints: list[Checkpoint]
    evaluations: list[Evaluation]
    has_model: bool
    ranking: Ranking | None
    launch_record: files.Json
    damage: str | None = None  # if set, only the jobs are known
    is_private: bool = False  # the record is whole, but a colleague's

    @property
    def cancel_requested(self) -> bool:
        return requests.cancel(self.launch) in self.requests

    def commit_of(self, repository: hub_commits.Repository) -> str | None:
        """The commit that the run takes. None for what is not on the hub, or was never found there."""
        if not is_on_hub(repository.name):
            return None
        if not repository.may_move:
            return repository.revision
        return hub_commits.recorded(self.run, self.launch, self.spec, repository)

    @property
    def training_jobs(self) -> list[Job]:
        """The training jobs of the current launch."""
        of_launch = [job for job in self.jobs if job.is_training and job.submission.launch == self.launch]
        return [job for job in of_launch if not job.submission.prepares]

    def checkpoint_at(self, step: int | None) -> Checkpoint | None:
        for checkpoint in self.checkpoints:
            if checkpoint.step == step:
                return checkpoint
        return None

    def evaluation_at(self, step: int) -> Evaluation:
        """An empty one, if nothing is stored for the step."""
        for evaluation in self.evaluations:
            if evaluation.step == step:
                return evaluation
        return Evaluation(step)


def read(run: Run, known_jobs: list[Job] | None = None) -> Facts:
    """Raises Damaged, or one of files.MISREAD, unless the record is whole."""
    if run.is_guessed:
        raise files.damaged(f"{run.dir / IDENTITY_FILE} is damaged")
    launch = run.last_launch()
    # The outcome is read before what it sums up, so a finished run never lacks its last checkpoint.
    outcome = attempts.read_outcome(run, launch)
    all_attempts = attempts.read_all(run)
    job_spec = spec.read(run, launch)
    try:
        saved = checkpoints.read_all(run)
        has_model = bool(files.names_in(run.model_dir))
    except PermissionError:  # a colleague's scratch
        saved = []
        has_model = False
    if known_jobs is None:
        known_jobs = jobs.read_all(run)
    return Facts(
        run=run,
        launch=launch,
        spec=job_spec,
        jobs=known_jobs,
        outcome=outcome,
        requests=requests.pending(run),
        attempts=all_attempts,
        progress=attempts.latest_progress_among(run, all_attempts),
        checkpoints=saved,
        evaluations=evaluations.read_all(run),
        has_model=has_model,
        ranking=evaluations.read_ranking(run, launch, job_spec.evaluating),
        launch_record=run.read_launch(launch),
    )


def for_damaged_run(run: Run, known_jobs: list[Job], damage: str, *, is_private: bool) -> Facts:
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
