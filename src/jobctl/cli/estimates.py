"""Estimates as text of 80 columns, from their JSON."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobctl.cli import output
from jobctl.core.store import checkpoints
from jobctl.core.units import counted, short_duration

if TYPE_CHECKING:
    from jobctl.login.report.details import RunDetails

Json = dict[str, Any]
_WIDTH = 80
_LABEL_WIDTH = 12
_CONTINUATION = " " * (_LABEL_WIDTH + 4)
_UNKNOWN = "not known"
_COUNT_UNITS = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}
_TABLE_ALIGNMENTS = {
    "GPUS": ">", "DEEPSPEED": "<", "BATCH": ">", "GPU GiB": ">", "HOST GiB": ">", "TIME": ">", "GPU-HOURS": "<",
}  # fmt: skip


def lines(estimate: Json, *, full: bool = True) -> list[str]:
    """A run's estimate. Its warnings are left for the caller to put last."""
    text = field("model", _model(estimate))
    text += field("GPU memory", _gpu_memory(estimate))
    if full:
        text += field("", _memory_parts(estimate))
    text += field("host memory", f"{_size(estimate['host_memory_gib'])} a node")
    text += field("disk", _disk(estimate))
    text += field("steps", _steps(estimate))
    text += field("time", _with_range(estimate["wall_time_s"], _time))
    text += field("GPU-hours", _with_range(estimate["gpu_hours"], _hours))
    if estimate["corrected_from_runs"]:
        text += field("corrected", f"from {counted(estimate['corrected_from_runs'], 'finished run')} on this cluster")
    if full:
        text += list_field("assuming", estimate["assumptions"])
    return text + _remedy(estimate)


def beside(estimate: Json, details: "RunDetails") -> list[str]:
    """A run's estimate beside its outcome."""
    expected = {
        "GPU memory": _size(estimate["gpu_memory_gib"]),
        "host memory": _size(estimate["host_memory_gib"]),
        "checkpoint": _size(estimate["checkpoint_gib"]),
        "steps": f"{estimate['steps']:,}" if estimate["steps"] else _UNKNOWN,
        "time": _with_range(estimate["wall_time_s"], _time),
        "GPU-hours": _with_range(estimate["gpu_hours"], _hours),
    }
    outcomes = _outcomes(details)
    rows = [("", "ESTIMATE", "OUTCOME")]
    rows += [(name, figure, outcomes.get(name, "-")) for name, figure in expected.items()]
    width = max(len(figure) for _, figure, _ in rows)
    return [f"  {name:<{_LABEL_WIDTH}}{figure:<{width}}  {outcome}" for name, figure, outcome in rows]


def table(estimate: Json) -> list[str]:
    """The output of `jobctl estimate`."""
    rows = [list(_TABLE_ALIGNMENTS), *(_table_cells(row) for row in estimate["rows"])]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(_TABLE_ALIGNMENTS.values(), widths, strict=True)]
    text = [*_table_heading(estimate), ""]
    for row in rows:
        text.append("  ".join(format(cell, spec) for cell, spec in zip(row, formats, strict=True)).rstrip())
    text.append("")
    if any(row["gradient_checkpointing"] for row in estimate["rows"]):
        text.append("* with gradient checkpointing")
    text.append("Saving and evaluating are not counted; `jobctl plan` counts them.")
    return text


def field(name: str, text: str) -> list[str]:
    """The lines of a labelled text. No line breaks at an `output.NO_BREAK`."""
    text = output.NO_BREAK.join(output.visible(part) for part in text.split(output.NO_BREAK))
    label = f"  {name:<{_LABEL_WIDTH}}"
    wrapped = textwrap.wrap(text, _WIDTH, initial_indent=label, subsequent_indent=_CONTINUATION, break_on_hyphens=False)
    return [line.replace(output.NO_BREAK, " ") for line in wrapped]


def unwrapped_field(name: str, text: str) -> str:
    """One line however long, so that it can be copied."""
    return f"  {name:<{_LABEL_WIDTH}}{output.visible(text)}"


def list_field(name: str, items: list[str]) -> list[str]:
    """The lines of several texts under one label."""
    text = []
    for item in items:
        text += field(name, item)
        name = ""
    return text


def _model(estimate: Json) -> str:
    text = f"{estimate['architecture']}, {_count(estimate['parameters'])} parameters"
    if estimate["trained_parameters"] != estimate["parameters"]:
        text += f", and an adapter of {_count(estimate['trained_parameters'])}"
    return text


def _gpu_memory(estimate: Json) -> str:
    needed = f"{_size(estimate['gpu_memory_gib'])} each"
    if estimate["gpu_capacity_gib"] is None:
        return f"{needed}; the GPU is not known"
    if estimate["fits"] is None:
        verdict = "may not fit"
    elif estimate["fits"]:
        verdict = "fits"
    else:
        verdict = "DOES NOT FIT"
    return f"{needed}: {verdict} the {_size(estimate['gpu_capacity_gib'])} of {estimate['gpu']}"


def _memory_parts(estimate: Json) -> str:
    parts = estimate["gpu_memory_parts_gib"]
    return ", ".join(f"{name}{output.NO_BREAK}{gib:.1f}" for name, gib in parts.items() if abs(gib) >= 0.05)


def _disk(estimate: Json) -> str:
    total = _UNKNOWN
    if estimate["disk_gib"] is not None:
        total = f"up to {_size(estimate['disk_gib'])}"
    return f"{_size(estimate['checkpoint_gib'])} a checkpoint; in all, {total}"


def _steps(estimate: Json) -> str:
    count = _UNKNOWN
    if estimate["steps"] is not None:
        count = f"{estimate['steps']:,}"
    step_s = estimate["step_s"]
    if not step_s:
        return count
    if step_s < 10:
        return f"{count}, of about {step_s:.2f} s"
    return f"{count}, of about {step_s:,.0f} s"


def _remedy(estimate: Json) -> list[str]:
    remedy = estimate["remedy"]
    if remedy is None:
        if estimate["fits"] is not False:
            return []
        advice = "no sharding, batch or number of GPUs is enough; lower training.max_length, or take a larger GPU"
        return field("to fit", advice)
    needs = f"{_size(remedy['gpu_memory_gib'])} a GPU, {_size(remedy['host_memory_gib'])} a node"
    if remedy["gpu_hours"]:
        needs += f" and {_with_range(remedy['gpu_hours'], _hours)} GPU-hours"
    return field("to fit", f"set these, for {needs}:") + [_CONTINUATION + line for line in remedy["lines"]]


def _outcomes(details: "RunDetails") -> dict[str, str]:
    """The figures that the run has measured so far, by the estimate's labels."""
    outcomes = {}
    performance = details.performance
    if performance:
        if performance.peak_reserved_gib:
            outcomes["GPU memory"] = f"{_size(performance.peak_reserved_gib)} reserved"
        outcomes["host memory"] = f"up to {_size(performance.peak_host_memory_gib * _ranks_per_node(details))}"
    if details.checkpoints:
        outcomes["checkpoint"] = _size(_checkpoint_gib(details.checkpoints[-1].path))
    if details.max_steps:
        outcomes["steps"] = f"{details.max_steps:,}"
    so_far = "" if details.state == "completed" else " so far"
    wall_s = sum(attempt.elapsed_s for attempt in details.attempts)
    if wall_s:
        outcomes["time"] = _time(wall_s) + so_far
    if details.attempts:
        outcomes["GPU-hours"] = _hours(details.gpu_hours.total) + so_far
    return outcomes


def _ranks_per_node(details: "RunDetails") -> int:
    counts = [len(attempt.ranks) // max(1, len(attempt.nodes)) for attempt in details.attempts]
    return max([1, *counts])


def _checkpoint_gib(folder: str) -> float:
    checkpoint = checkpoints.read(Path(folder))
    if checkpoint is None:
        return 0
    return sum(checkpoint.sizes.values()) / 2**30


def _table_heading(estimate: Json) -> list[str]:
    gpu = estimate["gpu"]
    if estimate["gpu_capacity_gib"]:
        gpu += f" ({_size(estimate['gpu_capacity_gib'])})"
    length = f"{estimate['length']:,}"
    if estimate["target_length"]:
        length += f" + {estimate['target_length']:,}"
    text = field("model", _model(estimate))
    text += field(
        "GPU", f"{gpu}, {estimate['gpus_per_node']} a node, {estimate['network_gbit']:g} Gbit/s between nodes"
    )
    text += field("work", f"{_count(estimate['tokens'])} tokens, in rows of {length}")
    text += field("checkpoint", _size(estimate["rows"][-1]["checkpoint_gib"]))
    text += list_field("assuming", estimate["assumptions"])
    return [line.removeprefix("  ") for line in text]


def _table_cells(row: Json) -> list[str]:
    mark = "*" if row["gradient_checkpointing"] else " "
    wall_time = "-"
    if row["wall_time_s"]:
        wall_time = _time(row["wall_time_s"]["expected"])
    gpu_hours = _with_range(row["gpu_hours"], _hours)
    if row["fits"] is False:
        gpu_hours = "does not fit"
    return [
        str(row["gpus"]),
        row["deepspeed"],
        f"{row['per_device_train_batch_size']}{mark}",
        f"{row['gpu_memory_gib']:,.1f}",
        f"{row['host_memory_gib']:,.0f}",
        wall_time,
        gpu_hours,
    ]


def _with_range(span: Json | None, as_text: Callable[[float], str]) -> str:
    if not span:
        return _UNKNOWN
    return f"{as_text(span['expected'])} ({as_text(span['low'])} to {as_text(span['high'])})"


def _time(duration_s: float) -> str:
    if duration_s >= 600:
        duration_s = round(duration_s / 60) * 60
    return short_duration(duration_s)


def _hours(hours: float) -> str:
    if hours >= 10:
        return f"{hours:,.0f}"
    if hours >= 0.001:
        return f"{hours:.2g}"
    return f"{hours:.4f}"


def _size(gib: float) -> str:
    if gib < 0.1:
        return f"{gib * 1024:.1f} MiB"
    if gib < 100:
        return f"{gib:.1f} GiB"
    return f"{gib:,.0f} GiB"


def _count(count: float) -> str:
    """A count such as 6.74B."""
    for unit, scale in _COUNT_UNITS.items():
        if count >= scale:
            return _three_digits(count / scale) + unit
    return _three_digits(count)


def _three_digits(number: float) -> str:
    if number >= 999.5:  # which would round to 1e+03
        return f"{number:.4g}"
    return f"{number:.3g}"
