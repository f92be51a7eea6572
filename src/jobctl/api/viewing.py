"""Looking at runs: their logs, a live view and a page. These store final accounting, and change nothing else."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jobctl.api.following import follow_all
from jobctl.api.locating import Reference, find_group, homes_to_search, locate, locate_all
from jobctl.errors import refuse
from jobctl.reconcile.observe import observe, observe_one
from jobctl.report import live_view
from jobctl.report.curves import Losses
from jobctl.report.live_view import Watched
from jobctl.report.logs import LogText, Reader, Selection
from jobctl.runs import files, unsettled
from jobctl.runs.run import current_user
from jobctl.state.view import View

_ORDER_OF_STATES = {"running": 0, "failed": 1, "unknown": 1, "pending": 2}


@dataclasses.dataclass(frozen=True)
class HtmlReport:
    id: str  # of the run, sweep or pipeline
    html: str


def logs(
    run: Reference | None = None,
    *,
    follow: bool = False,
    lines: int | None = None,
    rank: int = 0,
    all_ranks: bool = False,
    eval_step: int | None = None,
    job: bool = False,
    raw: bool = False,
    on_unfinished: Callable[[str], None] | None = None,
    cluster: str | None = None,
) -> Iterator[LogText]:
    """A run's output over all attempts, or an evaluation's. With `follow`, until that work has ended.

    Unless `raw`, a progress bar gives its last state, once its line ends; `on_unfinished` gets those in between.
    """
    if all_ranks and (rank or job or raw):
        raise refuse("--all-ranks does not go with --rank, --job or --raw", "leave one out")
    view = observe_one(locate(run, cluster))
    selection = _checked(view, Selection(rank, eval_step, job, not raw, all_ranks), follow)
    return _read_logs(view, selection, lines, follow, on_unfinished)


def watch(
    runs: Reference | Sequence[Reference] = (), *, in_full: int | None = None, cluster: str | None = None
) -> Iterator[list[Watched]]:
    """How the runs stand, again and again until all have settled. With none named: the active ones, else the newest.

    Those that are running come first. With `in_full`, only so many have their curve and log read.
    """
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    found = {run.dir: run for name in named for run in locate_all(name, cluster)}
    return _frames(observe(list(found.values())) if named else _active_or_newest(cluster), in_full)


def html_report(run: Reference | None = None, *, cluster: str | None = None) -> HtmlReport:
    """One self-contained HTML page about a run, a sweep or a pipeline."""
    from jobctl.report import html_page  # matplotlib takes most of a second

    group = find_group(run, cluster)
    views = observe(group.runs() if group else [locate(run, cluster)])
    if not views:
        raise refuse(f"{run} has no runs left", "`jobctl status --all` lists the runs")
    return HtmlReport((group or views[0].facts.run).id, html_page.render(views, group.identity if group else None))


def _read_logs(
    view: View, selection: Selection, lines: int | None, follow: bool, on_unfinished: Callable[[str], None] | None
) -> Iterator[LogText]:
    reader = Reader(view.facts.run, selection, lines)
    said_anything = False
    for (latest,) in follow_all([view]):
        last = not follow or _has_ended(latest, selection.eval_step)
        for text in reader.read(last=last):
            said_anything = True
            yield text
        if not (said_anything or reader.unfinished):
            said_anything = True
            yield LogText(f"no output so far; the run is {latest.training.state}\n", from_supervisor=True)
        if last:
            return
        if on_unfinished and reader.unfinished:
            on_unfinished(reader.unfinished)


def _active_or_newest(cluster: str | None) -> list[View]:
    user, newest = current_user(), locate(None, cluster)
    found = [
        run for home in homes_to_search(cluster) for run in unsettled.find(home, user, files.names_in(home / "runs"))
    ]
    views = observe(sorted({run.dir: run for run in [newest, *found]}.values(), key=lambda run: run.id))
    return [view for view in views if not view.settled] or views[-1:]


def _frames(first: list[View], in_full: int | None) -> Iterator[list[Watched]]:
    losses = Losses(live_view.CURVE_POINTS)
    shown: dict[Path, tuple[View, bool, Watched]] = {}
    for views in follow_all(first):
        frame = []
        for index, view in enumerate(sorted(views, key=lambda each: _ORDER_OF_STATES.get(each.training.state, 3))):
            key, is_full = view.facts.run.dir, in_full is None or index < in_full
            if key not in shown or shown[key][0] is not view or shown[key][1] != is_full:
                shown[key] = view, is_full, live_view.of(view, losses if is_full else None)
            frame.append(shown[key][2])
        yield frame
        if all(view.settled for view in views):
            return


def _checked(view: View, selection: Selection, following: bool) -> Selection:
    run_id, spec = view.facts.run.id, view.facts.spec
    steps = [each.step for each in view.evaluations.all]
    if selection.eval_step is not None and selection.eval_step not in steps and (view.settled or not following):
        raise refuse(
            f"{run_id} has no evaluation of step {selection.eval_step}",
            f"it has: {', '.join(map(str, steps)) or 'none'}",
        )
    shape = spec.shape(evaluating=selection.eval_step is not None)
    ranks = max([shape.tasks, *(len(attempt.ranks) for attempt in view.facts.attempts)])
    if selection.rank >= ranks:
        raise refuse(f"{run_id} has no rank {selection.rank}", f"its ranks are 0 to {ranks - 1}")
    if selection.eval_step is None:
        never_started = not view.facts.attempts and view.training.state == "failed"
        return dataclasses.replace(selection, job=selection.job or never_started)
    own_job = any(each.step == selection.eval_step and each.job_key for each in view.facts.evaluations)
    in_training = spec.evaluating is not None and not spec.evaluating.in_own_job and not own_job
    return dataclasses.replace(selection, eval_step=None) if in_training else selection


def _has_ended(view: View, eval_step: int | None) -> bool:
    known = eval_step is None or any(each.step == eval_step for each in view.evaluations.all)
    working = (
        any(job.job.submission.step == eval_step for job in view.live_jobs) or eval_step in view.evaluations.outstanding
    )
    return view.settled or (known and not working)
