"""The screen of `watch`: one run in full, or a table of several."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import click
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from jobctl.cli import output, tables, terminal_curves
from jobctl.core.debug_log import passing_over
from jobctl.core.units import counted, short_duration
from jobctl.login.report.status import metric_names

if TYPE_CHECKING:
    from jobctl import Watched
    from jobctl.core.state.evaluating import Evaluation

_MOST_COLUMNS = 120
_ONCE_ROWS = 24  # the height of a view that does not fill the screen
_CHART_ROWS = range(4, 17)
_EVALUATION_ROWS = 3
_LEAST_LOG_ROWS = 5  # with the rule above it
_REMARK_ROWS = 4
_BAR_COLUMNS = 20
_SPARKLINE_COLUMNS = 8
_METRIC_COLUMNS = 10
_LEAST_NAME_COLUMNS = 8
_NEAR_BUDGET = 0.9


def keep_showing(console: Console, first: "list[Watched]", frames: "Iterator[list[Watched]]") -> None:
    """Shows each frame on the whole screen. The last view stays behind, after a Ctrl-C too."""
    runs = first
    live = Live(Screen(runs, fills=True), console=console, screen=True, auto_refresh=False)
    try:
        live.start(refresh=True)  # under `with`, a Ctrl-C during this first frame would not give the terminal back
        for runs in frames:
            live.update(Screen(runs, fills=True), refresh=True)
    finally:
        with passing_over(OSError):  # the terminal is gone
            live.stop()
            console.print(Screen(runs, fills=True))


class Screen:
    """One frame of `watch`. With `fills`, it takes the terminal's height and no more."""

    def __init__(self, runs: "list[Watched]", *, fills: bool = False) -> None:
        self._runs = runs
        self._fills = fills

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        options = options.reset_height().update_width(min(options.max_width, _MOST_COLUMNS))
        rows = None
        if self._fills:
            rows = console.height - 1
        if len(self._runs) == 1:
            parts = _one_run(self._runs[0], console, options, rows or _ONCE_ROWS)
        else:
            parts = _several_runs(self._runs, options, rows)
        for part in parts:
            for segment in console.render(part, options):  # a log may hold what the terminal's encoding lacks
                yield segment._replace(text=segment.text.encode(options.encoding, "replace").decode(options.encoding))


class News(NamedTuple):
    """A line for a pipe or a file, which is printed when the gist of its topic changes."""

    topic: object
    gist: object  # None if there is nothing to say
    line: str


def news(run: "Watched") -> Iterator[News]:
    if _has_restarted(run):
        yield News("attempt", run.attempt, f"attempt {run.attempt}")

    state_line = "  ".join([run.state, *_progress(run), f"{_gpu_hours(run)} GPU-h"])
    yield News("state", (run.state, _progress_mark(run)), state_line)

    reason_gist = None
    if run.reason:
        reason_gist = (run.reason, bool(run.expected_start))
    yield News("reason", reason_gist, _reason(run))
    yield News("starting", run.starting, run.starting or "")

    for warning in run.warnings:
        yield News(warning[:12], True, warning)  # by its start, since its figures keep changing
    for evaluation in run.evaluations:
        scores = "  ".join(f"{name} {output.score(value)}" for name, value in evaluation.metrics.items())
        line = f"evaluation {evaluation.step}: {evaluation.reason or scores or evaluation.state}"
        has_ended = evaluation.state not in ("pending", "running")
        yield News(evaluation.step, evaluation if has_ended else None, line)


def wrapped(line: str) -> str:
    return textwrap.fill(output.visible(line), 80, subsequent_indent=" " * 10)


def _progress_mark(run: "Watched") -> int | None:
    """A number that grows with each tenth of the run or, where its length is not known, each power of ten."""
    if run.step is None:
        return None
    if run.max_steps:
        return 10 * run.step // run.max_steps
    return len(str(run.step))


def _has_restarted(run: "Watched") -> bool:
    return run.attempt is not None and run.attempt > 1


def _one_run(run: "Watched", console: Console, options: ConsoleOptions, rows: int) -> list[RenderableType]:
    head: list[RenderableType] = [_title(run), _gauges(run, options), *_remarks(run)]
    scores: list[RenderableType] = []
    if run.evaluations:
        scores = ["", _evaluations(run, options.max_width)]
    free_rows = rows - sum(len(console.render_lines(part, options)) for part in [*head, *scores])
    log_rows = max(_LEAST_LOG_ROWS, free_rows // 3)
    chart_rows = min(free_rows - 1 - log_rows, _CHART_ROWS[-1])
    if run.loss_curve and chart_rows in _CHART_ROWS and not options.ascii_only:
        chart = terminal_curves.chart(run.loss_curve, run.max_steps, options.max_width, chart_rows)
        head.append("")
        head += [tables.cropped(line) for line in chart]
        free_rows -= chart_rows + 1
    return [*head, *scores, *_log(run, "log", free_rows)]


def _title(run: "Watched") -> Text:
    facts = f"run {run.id}"
    if run.job_id:
        facts += f"  job {run.job_id}"
    if _has_restarted(run):
        facts += f"  attempt {run.attempt}"
    name = Text(output.visible(run.name), "bold")
    return Text("  ").join([name, _state(run), Text(facts, "dim")])


def _gauges(run: "Watched", options: ConsoleOptions) -> Table:
    grid = Table.grid(padding=(0, 2))
    progress = "  ".join(_progress(run))
    if progress and run.max_steps:
        grid.add_row(Text("progress", "dim"), _bar((run.step or 0) / run.max_steps, "cyan", options), progress)
    elif progress:
        grid.add_row(Text("progress", "dim"), progress)

    spent = run.gpu_hours.total
    budget = run.budget_gpu_hours
    if not budget:
        grid.add_row(Text("cost", "dim"), f"{output.hours(spent)} GPU-hours")
        return grid
    cost = f"{output.hours(spent)} of {budget:g} GPU-hours"
    if run.reserved_gpu_hours:
        cost += f", {output.hours(run.reserved_gpu_hours)} reserved"
    is_near_budget = spent + run.reserved_gpu_hours >= _NEAR_BUDGET * budget
    colour = "yellow" if is_near_budget else "green"
    grid.add_row(Text("budget", "dim"), _bar(spent / budget, colour, options), cost)
    return grid


def _bar(share: float, colour: str, options: ConsoleOptions) -> Text:
    """A bar that, unlike rich's, shows its length without colours too."""
    filled = round(min(share, 1) * _BAR_COLUMNS)
    full, empty = "=." if options.ascii_only else "━─"
    return Text.assemble((full * filled, colour), (empty * (_BAR_COLUMNS - filled), "dim"))


def _progress(run: "Watched") -> list[str]:
    parts = []
    if run.step is not None:
        parts.append(f"step {output.steps(run)}")
    if run.loss is not None:
        parts.append(f"loss {output.figure(run.loss)}")
    if run.time_left_s:
        parts.append(f"{short_duration(run.time_left_s)} left")
    return parts


def _remarks(run: "Watched") -> list[Text]:
    remarks = []
    if run.reason:
        remarks.append(Text(output.visible(_reason(run))))
    if run.starting:
        remarks.append(Text(run.starting))
    if run.state == "failed":
        remarks.append(Text(f"`jobctl why {run.id}` says more", "dim"))
    return remarks + [Text(output.visible(warning), "yellow") for warning in run.warnings]


def _reason(run: "Watched") -> str:
    reason = output.cause_and_reason(run)
    if run.expected_start:
        return f"expected to start {output.local_time(run.expected_start)}; {reason}"
    return reason


def _evaluations(run: "Watched", width: int) -> Table:
    """A table of the best evaluation and the newest ones."""
    older = run.evaluations[:-_EVALUATION_ROWS]
    shown = [evaluation for evaluation in older if evaluation.step == run.best_step]
    shown += run.evaluations[-_EVALUATION_ROWS:]
    names = _metrics_that_fit(shown, run.metric, width - len("EVALUATED  completed  best"))
    rows = []
    for evaluation in shown:
        scores = {name: output.score(value) for name, value in evaluation.metrics.items()}
        note = Text(output.visible(evaluation.reason or ""))
        if evaluation.step == run.best_step:
            note = Text("best", "green")
        cells = [scores.get(name, "") for name in names]
        rows.append((f"step {evaluation.step}", tables.state(evaluation.state), *cells, note))
    return tables.table(("EVALUATED", "STATE", *(f"{name}>" for name in names), ""), rows, cropping=[""])


def _metrics_that_fit(evaluations: "list[Evaluation]", ranking_metric: str | None, width: int) -> list[str]:
    """The metric that ranks, and then others as far as there is room."""
    names = metric_names(evaluations)
    names.sort(key=lambda name: not f"{name}/".startswith(f"{ranking_metric}/"))
    while len(names) > 1 and sum(max(len(name), _METRIC_COLUMNS) + 2 for name in names) > width:
        names.pop()
    return names


def _log(run: "Watched", title: str, rows: int) -> list[RenderableType]:
    """The end of the log under a rule, in this many rows in all."""
    line_count = rows - 1
    if line_count < 1 or not run.log_tail:
        return []
    parts: list[RenderableType] = [Rule(Text(title, "dim"), align="left", style="dim")]
    for line in run.log_tail[-line_count:]:
        parts.append(tables.cropped(Text(output.visible(click.unstyle(line).expandtabs()))))
    return parts


def _several_runs(runs: "list[Watched]", options: ConsoleOptions, rows: int | None) -> list[RenderableType]:
    group_name = None
    if len({run.group for run in runs}) == 1:
        group_name = runs[0].group_name
    remarks = _shared_remarks(runs)
    shown = runs
    if rows is not None:
        remarks = [tables.cropped(remark) for remark in remarks[:_REMARK_ROWS]]
        shown = runs[: max(1, rows - 3 - len(remarks))]  # less the title, the headings and the line on the rest

    parts: list[RenderableType] = [_tally(runs, group_name), _table(shown, group_name, options), *remarks]
    if len(shown) < len(runs):
        parts.append(Text(f"and {len(runs) - len(shown)} more; `jobctl watch --once` lists all", "dim"))
    log_rows = _LEAST_LOG_ROWS
    if rows is not None:
        log_rows = rows - len(shown) - len(parts) - 1
    first = runs[0]
    if log_rows > 1 and first.state in ("running", "failed") and first.log_tail:
        parts += ["", *_log(first, f"log of {first.id}", log_rows)]
    return parts


def _tally(runs: "list[Watched]", group_name: str | None) -> Text:
    line = Text()
    if group_name:
        line.append(f"{output.visible(group_name)}  ", "bold")
    gpu_hours = sum(run.gpu_hours.total for run in runs)
    line.append(f"{output.tally(runs)}; {output.hours(gpu_hours)} GPU-hours")
    return tables.cropped(line)


def _table(runs: "list[Watched]", group_name: str | None, options: ConsoleOptions) -> Table:
    rows = [_cells(run, group_name, options) for run in runs]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    for spare in ("", "BEST>", "LEFT>"):  # these give way, so that a name keeps a few letters
        if spare in headings and _least_width(headings, rows) > options.max_width:
            headings.remove(spare)
    cells = [[row[heading] for heading in headings] for row in rows]
    grid = tables.table(headings, cells, cropping=["NAME"])
    if options.max_width < 100:
        grid.padding = (0, 1, 0, 0)
    return grid


def _cells(run: "Watched", group_name: str | None, options: ConsoleOptions) -> dict[str, str | Text | None]:
    """A run's row of the table, by heading."""
    name = run.name
    if group_name:
        name = name.removeprefix(f"{group_name}-")
    sparkline = None
    if not options.ascii_only:
        sparkline = terminal_curves.sparkline(run.loss_curve, _SPARKLINE_COLUMNS)
    return {
        "RUN": run.id,
        "NAME": name,
        "STATE": _state(run),
        "STEP>": output.steps(run),
        "LOSS>": output.figure(run.loss),
        "": sparkline,
        "BEST>": output.figure(run.best_score),
        "LEFT>": short_duration(run.time_left_s) if run.time_left_s else None,
        "GPU-H>": _gpu_hours(run),
    }


def _least_width(headings: list[str], rows: list[dict[str, str | Text | None]]) -> int:
    total = len(headings) - 1  # the gaps
    for heading in headings:
        width = max(len(heading), *(len(row[heading] or "") for row in rows))
        if heading == "NAME":
            width = min(width, _LEAST_NAME_COLUMNS)
        total += width
    return total


def _shared_remarks(runs: "list[Watched]") -> list[Text]:
    """The runs' reasons and warnings. Runs that wait for the same reason share a line."""
    ids_by_remark: dict[str, list[str]] = {}
    for run in runs:
        remarks = run.warnings
        if run.reason and run.cause != "halving":
            remarks = [_reason(run), *remarks]
        for remark in remarks:
            ids_by_remark.setdefault(output.visible(remark), []).append(run.id)
    lines = []
    for remark, ids in ids_by_remark.items():
        label = ids[0]
        if len(ids) > 1:
            label = counted(len(ids), "run")
        lines.append(Text.assemble((f"{label:<11} ", "dim"), remark))
    return lines


def _state(run: "Watched") -> Text:
    return tables.state(output.state_name(run), stale=run.stale)


def _gpu_hours(run: "Watched") -> str:
    spent = output.hours(run.gpu_hours.total)
    if run.budget_gpu_hours:
        return f"{spent}/{run.budget_gpu_hours:.4g}"
    return spent
