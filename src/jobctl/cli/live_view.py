"""The screen of `watch`: one run in full, or a table of several."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from jobctl.cli import output, tables, terminal_curves
from jobctl.core.debug_log import passing_over
from jobctl.core.units import counted, short_duration

if TYPE_CHECKING:
    from jobctl import Watched
    from jobctl.core.state.evaluating import Evaluation

_WIDEST, _ONCE_ROWS = 120, 24
_CHART_ROWS = range(4, 17)
_EVALUATION_ROWS, _LEAST_LOG_ROWS, _REMARK_ROWS = 3, 4, 4
_BAR_COLUMNS, _SPARKLINE_COLUMNS, _METRIC_COLUMNS = 20, 8, 10
_NEAR_BUDGET = 0.9


def keep_showing(console: Console, first: "list[Watched]", frames: "Iterator[list[Watched]]") -> None:
    """On the whole screen. The last view stays behind, after a Ctrl-C too."""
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
    """With `fills`, it takes the terminal's height and no more."""

    def __init__(self, runs: "list[Watched]", *, fills: bool = False) -> None:
        self._runs, self._fills = runs, fills

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        options = options.reset_height().update_width(min(options.max_width, _WIDEST))
        rows = console.height - 1 if self._fills else None
        if len(self._runs) == 1:
            parts = _one(self._runs[0], console, options, rows or _ONCE_ROWS)
        else:
            parts = _several(self._runs, options, rows)
        for part in parts:
            for segment in console.render(part, options):  # a log may hold what the terminal's encoding lacks
                yield segment._replace(text=segment.text.encode(options.encoding, "replace").decode(options.encoding))


def news(run: "Watched") -> Iterator[tuple[object, object, str]]:
    """Topics, each with what must differ for it to be worth another line (None: nothing to say), and that line."""
    tenth = None if run.step is None else 10 * run.step // run.max_steps if run.max_steps else len(str(run.step))
    yield "attempt", run.attempt if (run.attempt or 0) > 1 else None, f"attempt {run.attempt}"
    yield "state", (run.state, tenth), "  ".join([run.state, *_progress(run), f"{_spent(run)} GPU-h"])
    yield "reason", (run.reason, bool(run.expected_start)) if run.reason else None, _reason(run)
    for warning in run.warnings:
        yield warning[:12], True, warning  # by its start, since its figures keep changing
    for each in run.evaluations:
        scores = "  ".join(f"{name} {_score(value)}" for name, value in each.metrics.items())
        ended = None if each.state in ("pending", "running") else each
        yield each.step, ended, f"evaluation {each.step}: {each.reason or scores or each.state}"


def wrapped(line: str) -> str:
    return textwrap.fill(output.visible(line), 80, subsequent_indent=" " * 10)


def _one(run: "Watched", console: Console, options: ConsoleOptions, rows: int) -> list[RenderableType]:
    head: list[RenderableType] = [_title(run), _gauges(run, options), *_remarks(run)]
    scores: list[RenderableType] = ["", _evaluations(run, options.max_width)] if run.evaluations else []
    rows -= sum(len(console.render_lines(part, options)) for part in [*head, *scores])
    chart_rows = min(rows - 1 - max(_LEAST_LOG_ROWS + 1, rows // 3), _CHART_ROWS[-1])
    if run.loss_curve and chart_rows in _CHART_ROWS and not options.ascii_only:
        head += [
            "",
            *map(_cropped, terminal_curves.chart(run.loss_curve, run.max_steps, options.max_width, chart_rows)),
        ]
        rows -= chart_rows + 1
    return [*head, *scores, *_log(run, "log", rows)]


def _title(run: "Watched") -> Text:
    facts = [f"run {run.id}", run.job_id and f"job {run.job_id}", (run.attempt or 0) > 1 and f"attempt {run.attempt}"]
    name = Text(output.visible(run.name), "bold")
    return Text("  ").join([name, _state(run), Text("  ".join(each for each in facts if each), "dim")])


def _gauges(run: "Watched", options: ConsoleOptions) -> Table:
    grid = Table.grid(padding=(0, 2))
    if progress := _progress(run):
        bar = _bar((run.step or 0) / run.max_steps, "cyan", options) if run.max_steps else ""
        grid.add_row(Text("progress", "dim"), *([bar] if bar else []), "  ".join(progress))
    spent = f"{output.hours(run.gpu_hours.total)} GPU-hours"
    if budget := run.budget_gpu_hours:
        near = run.gpu_hours.total + run.reserved_gpu_hours >= _NEAR_BUDGET * budget
        held = f", {output.hours(run.reserved_gpu_hours)} reserved" if run.reserved_gpu_hours else ""
        spent = f"{output.hours(run.gpu_hours.total)} of {budget:g} GPU-hours{held}"
        grid.add_row(
            Text("budget", "dim"), _bar(run.gpu_hours.total / budget, "yellow" if near else "green", options), spent
        )
    else:
        grid.add_row(Text("cost", "dim"), spent)
    return grid


def _bar(share: float, colour: str, options: ConsoleOptions) -> Text:
    """Unlike rich's, it shows its length without colours too."""
    filled, (full, empty) = round(min(share, 1) * _BAR_COLUMNS), "=." if options.ascii_only else "━─"
    return Text.assemble((full * filled, colour), (empty * (_BAR_COLUMNS - filled), "dim"))


def _progress(run: "Watched") -> list[str]:
    parts = [
        run.step is not None and f"step {_steps(run)}",
        run.loss is not None and f"loss {run.loss:.4g}",
        run.time_left_s and f"{short_duration(run.time_left_s)} left",
    ]
    return [part for part in parts if isinstance(part, str)]


def _remarks(run: "Watched") -> list[Text]:
    found = [Text(output.visible(_reason(run)))] if run.reason else []
    if run.state == "failed":
        found.append(Text(f"`jobctl why {run.id}` says more", "dim"))
    return found + [Text(output.visible(warning), "yellow") for warning in run.warnings]


def _reason(run: "Watched") -> str:
    start = f"expected to start {output.local_time(run.expected_start)}; " if run.expected_start else ""
    return start + ": ".join(filter(None, [run.cause, run.reason]))


def _evaluations(run: "Watched", width: int) -> Table:
    """The newest, and the best. The metric that ranks comes first, and others as far as there is room."""
    shown = run.evaluations[-_EVALUATION_ROWS:]
    shown = [each for each in run.evaluations if each.step == run.best_step and each not in shown] + shown
    names = list(dict.fromkeys(name for each in shown for name in each.metrics))
    names.sort(key=lambda name: not f"{name}/".startswith(f"{run.metric}/"))
    room = width - len("EVALUATED  completed  best")
    while names[1:] and sum(max(len(name), _METRIC_COLUMNS) + 2 for name in names) > room:
        names.pop()
    rows = [
        (
            f"step {each.step}",
            tables.state(each.state),
            *(_score(each.metrics[name]) if name in each.metrics else "" for name in names),
            _note_on(each, run),
        )
        for each in shown
    ]
    return tables.table(("EVALUATED", "STATE", *(f"{name}>" for name in names), ""), rows, cropping=[""])


def _note_on(evaluation: "Evaluation", run: "Watched") -> Text:
    return Text("best", "green") if evaluation.step == run.best_step else Text(output.visible(evaluation.reason or ""))


def _log(run: "Watched", title: str, rows: int) -> list[RenderableType]:
    """`rows` count the rule above it."""
    if rows < 2 or not run.log_tail:
        return []
    lines = (output.visible(click.unstyle(line).expandtabs()) for line in run.log_tail[1 - rows :])
    return [Rule(Text(title, "dim"), align="left", style="dim"), *(_cropped(Text(line)) for line in lines)]


def _several(runs: "list[Watched]", options: ConsoleOptions, rows: int | None) -> list[RenderableType]:
    hours = output.hours(sum(run.gpu_hours.total for run in runs))
    group = runs[0].group_name if len({run.group for run in runs}) == 1 else None
    title = Text(f"{output.visible(group)}  " if group else "", "bold")
    parts: list[RenderableType] = [_cropped(Text.assemble(title, f"{output.tally(list(runs))}; {hours} GPU-hours"))]
    remarks = _shared_remarks(runs)[: None if rows is None else _REMARK_ROWS]
    shown = runs if rows is None else runs[: max(1, rows - 3 - len(remarks))]
    parts += [_table(shown, group, options), *(remarks if rows is None else map(_cropped, remarks))]
    if len(shown) < len(runs):
        parts.append(Text(f"and {len(runs) - len(shown)} more; `jobctl watch --once` lists all", "dim"))
    log_rows = _LEAST_LOG_ROWS + 1 if rows is None else rows - len(shown) - len(parts) - 1
    if log_rows > 1 and runs[0].state in ("running", "failed") and runs[0].log_tail:
        parts += ["", *_log(runs[0], f"log of {runs[0].id}", log_rows)]
    return parts


def _table(runs: "list[Watched]", group: str | None, options: ConsoleOptions) -> Table:
    columns: dict[str, list[str | Text | None]] = {
        "RUN": [run.id for run in runs],
        "NAME": [run.name.removeprefix(f"{group}-") if group else run.name for run in runs],
        "STATE": [_state(run) for run in runs],
        "STEP>": [None if run.step is None else _steps(run) for run in runs],
        "LOSS>": [None if run.loss is None else f"{run.loss:.4g}" for run in runs],
        "": [
            terminal_curves.sparkline([] if options.ascii_only else run.loss_curve, _SPARKLINE_COLUMNS) for run in runs
        ],
        "BEST>": [None if run.best_score is None else _score(run.best_score) for run in runs],
        "LEFT>": [short_duration(run.time_left_s) if run.time_left_s else None for run in runs],
        "GPU-H>": [_spent(run) for run in runs],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    for spare in ("", "BEST>", "LEFT>"):  # what gives way, so that a name keeps a few letters
        widths = [max(len(each or "") for each in [heading, *cells]) for heading, cells in columns.items()]
        if sum(widths) - max(0, widths[1] - 8) + len(widths) - 1 > options.max_width:
            columns.pop(spare, None)
    grid = tables.table(list(columns), zip(*columns.values(), strict=True), cropping=["NAME"])
    grid.padding = (0, 1, 0, 0) if options.max_width < 100 else grid.padding
    return grid


def _shared_remarks(runs: "list[Watched]") -> list[Text]:
    """Runs that wait for the same reason share a line."""
    sayers: dict[str, list[str]] = {}
    for run in runs:
        for remark in [*([_reason(run)] if run.reason and run.cause != "halving" else []), *run.warnings]:
            sayers.setdefault(output.visible(remark), []).append(run.id)
    return [
        Text.assemble((f"{counted(len(ids), 'run') if ids[1:] else ids[0]:<11} ", "dim"), remark)
        for remark, ids in sayers.items()
    ]


def _cropped(line: Text) -> Text:
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


def _state(run: "Watched") -> Text:
    return tables.state("halved" if run.cause == "halving" else run.state, "?" if run.stale else "")


def _steps(run: "Watched") -> str:
    return f"{run.step}/{run.max_steps}" if run.max_steps else str(run.step)


def _spent(run: "Watched") -> str:
    return output.hours(run.gpu_hours.total) + (f"/{run.budget_gpu_hours:.4g}" if run.budget_gpu_hours else "")


def _score(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4g}"
