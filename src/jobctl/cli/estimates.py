"""Estimates as text of 80 columns, from their JSON."""

import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jobctl.cli import output
from jobctl.core.units import counted, short_duration

if TYPE_CHECKING:
    from jobctl.login.report.details import RunDetails

Json = dict[str, Any]
_WIDTH, _LABEL = 80, 14
_UNKNOWN = "not known"


def lines(estimate: Json, *, full: bool = True) -> list[str]:
    """Its warnings are left for the caller to put last."""
    parts = ", ".join(
        f"{name}\0{gib:.1f}" for name, gib in estimate["gpu_memory_parts_gib"].items() if abs(gib) >= 0.05
    )
    disk = _UNKNOWN if estimate["disk_gib"] is None else f"up to {_size(estimate['disk_gib'])}"
    steps = _UNKNOWN if estimate["steps"] is None else f"{estimate['steps']:,}"
    fields = [
        ("model", _model(estimate)),
        ("GPU memory", f"{_size(estimate['gpu_memory_gib'])} each{_verdict(estimate)}"),
        *([("", parts)] if full else []),
        ("host memory", f"{_size(estimate['host_memory_gib'])} a node"),
        ("disk", f"{_size(estimate['checkpoint_gib'])} a checkpoint; in all, {disk}"),
        (
            "steps",
            steps
            + (
                f", of about {estimate['step_s']:,.{2 if estimate['step_s'] < 10 else 0}f} s"
                if estimate["step_s"]
                else ""
            ),
        ),
        ("time", _with_range(estimate["wall_time_s"], _time)),
        ("GPU-hours", _with_range(estimate["gpu_hours"], _hours)),
    ]
    if runs := estimate["corrected_from_runs"]:
        fields.append(("corrected", f"from {counted(runs, 'finished run')} on this cluster"))
    if full:
        fields += [("" if index else "assuming", text) for index, text in enumerate(estimate["assumptions"])]
    return [*(line for each in fields for line in field(*each)), *_remedy(estimate)]


def beside(estimate: Json, details: "RunDetails") -> list[str]:
    used, last = details.performance, details.checkpoints[-1:]
    wall_s = sum(each.elapsed_s for each in details.attempts)
    so_far = "" if details.state == "completed" else " so far"
    reserved_gib = used and used.peak_reserved_gib
    ranks = max((len(each.ranks) // max(1, len(each.nodes)) for each in details.attempts), default=0)
    rows = [
        ("", "ESTIMATE", "OUTCOME"),
        ("GPU memory", _size(estimate["gpu_memory_gib"]), f"{_size(reserved_gib)} reserved" if reserved_gib else "-"),
        (
            "host memory",
            _size(estimate["host_memory_gib"]),
            f"up to {_size(used.peak_host_memory_gib * max(1, ranks))}" if used else "-",
        ),
        ("checkpoint", _size(estimate["checkpoint_gib"]), _size(_saved_gib(last[0].path)) if last else "-"),
        (
            "steps",
            f"{estimate['steps']:,}" if estimate["steps"] else _UNKNOWN,
            f"{details.max_steps:,}" if details.max_steps else "-",
        ),
        ("time", _with_range(estimate["wall_time_s"], _time), _time(wall_s) + so_far if wall_s else "-"),
        (
            "GPU-hours",
            _with_range(estimate["gpu_hours"], _hours),
            _hours(details.gpu_hours.total) + so_far if details.attempts else "-",
        ),
    ]
    width = max(len(row[1]) for row in rows)
    return [f"  {name:<{_LABEL - 2}}{expected:<{width}}  {outcome}" for name, expected, outcome in rows]


def table(found: Json) -> list[str]:
    """For `jobctl estimate`."""
    rows = [("GPUS", "DEEPSPEED", "BATCH", "GPU GiB", "HOST GiB", "TIME", "GPU-HOURS")]
    for row in found["rows"]:
        hours, wall_s = row["gpu_hours"], row["wall_time_s"]
        rows.append(
            (
                str(row["gpus"]),
                row["deepspeed"],
                f"{row['per_device_train_batch_size']}{'*' if row['gradient_checkpointing'] else ' '}",
                f"{row['gpu_memory_gib']:,.1f}",
                f"{row['host_memory_gib']:,.0f}",
                _time(wall_s["expected"]) if wall_s else "-",
                _with_range(hours, _hours) if hours else "does not fit" if row["fits"] is False else _UNKNOWN,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    grid = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "><>>>><", widths, strict=True)).rstrip()
        for row in rows
    ]
    capacity = f" ({_size(found['gpu_capacity_gib'])})" if found["gpu_capacity_gib"] else ""
    nodes = f"{found['gpus_per_node']} a node, {found['network_gbit']:g} Gbit/s between nodes"
    length = f"{found['length']:,}" + (f" + {found['target_length']:,}" if found["target_length"] else "")
    fields = [
        ("model", _model(found)),
        ("GPU", f"{found['gpu']}{capacity}, {nodes}"),
        ("work", f"{_count(found['tokens'])} tokens, in rows of {length}"),
        ("checkpoint", _size(found["rows"][-1]["checkpoint_gib"])),
    ]
    notes = ["* with gradient checkpointing"] * any(row["gradient_checkpointing"] for row in found["rows"])
    heading = [line[2:] for each in fields for line in field(*each)]
    return [*heading, "", *grid, "", *notes, "Saving and evaluating are not counted; `jobctl plan` counts them."]


def _model(found: Json) -> str:
    trained = found["trained_parameters"]
    adapter = f", and an adapter of {_count(trained)}" if trained != found["parameters"] else ""
    return f"{found['architecture']}, {_count(found['parameters'])} parameters{adapter}"


def _verdict(estimate: Json) -> str:
    if estimate["gpu_capacity_gib"] is None:
        return "; the GPU is not known"
    verdict = {True: "fits", False: "DOES NOT FIT", None: "may not fit"}[estimate["fits"]]
    return f": {verdict} the {_size(estimate['gpu_capacity_gib'])} of {estimate['gpu']}"


def _remedy(estimate: Json) -> list[str]:
    if (remedy := estimate["remedy"]) is None:
        none = "no sharding, batch or number of GPUs is enough; lower training.max_length, or take a larger GPU"
        return field("to fit", none) if estimate["fits"] is False else []
    hours = f" and {_with_range(remedy['gpu_hours'], _hours)} GPU-hours" if remedy["gpu_hours"] else ""
    needs = f"{_size(remedy['gpu_memory_gib'])} a GPU, {_size(remedy['host_memory_gib'])} a node{hours}"
    return [*field("to fit", f"set these, for {needs}:"), *(" " * (_LABEL + 2) + line for line in remedy["lines"])]


def field(name: str, text: str) -> list[str]:
    """A NUL in the text is a space at which no line breaks."""
    first, rest = f"  {name:<{_LABEL - 2}}", " " * (_LABEL + 2)
    shown = "\0".join(map(output.visible, text.split("\0")))
    wrapped = textwrap.wrap(shown, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in wrapped]


def _saved_gib(folder: str) -> float:
    from pathlib import Path

    from jobctl.core.store import checkpoints

    saved = checkpoints.read(Path(folder))
    return sum(saved.sizes.values()) / 2**30 if saved else 0


def _with_range(span: Json | None, shown: Callable[[float], str]) -> str:
    return f"{shown(span['expected'])} ({shown(span['low'])} to {shown(span['high'])})" if span else _UNKNOWN


def _time(duration_s: float) -> str:
    return short_duration(duration_s if duration_s < 600 else round(duration_s / 60) * 60)


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}" if hours >= 0.001 else f"{hours:.4f}"


def _size(gib: float) -> str:
    return f"{gib * 1024:.1f} MiB" if gib < 0.1 else f"{gib:,.{1 if gib < 100 else 0}f} GiB"


def _count(count: float) -> str:
    scale, unit = next((pair for pair in zip((1e12, 1e9, 1e6, 1e3), "TBMk", strict=True) if count >= pair[0]), (1, ""))
    return f"{count / scale:.4g}{unit}" if count / scale >= 999.5 else f"{count / scale:.3g}{unit}"
