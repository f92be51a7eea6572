"""Input past a stated limit is refused at once, and text never acts on the terminal."""

import json
import os
import pty
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import jobctl

DEEP = "[" * 100_000 + "]" * 100_000
CHAIN = "".join(f"  V{n}: ${{env.V{n + 1}}}\n" for n in range(3000))
DOUBLING = "".join(f"  V{n + 1}: ${{env.V{n}}}${{env.V{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("files", "overrides", "said"),
    [
        (
            {"rows.jsonl": f'{{"text": "a"}}\n{{"text": {DEEP}}}'},
            ["data.train=rows.jsonl"],
            "rows.jsonl:2: this row nests",
        ),
        ({"rows.jsonl": f'{{"text": "a", "b": {"[" * 400 + "]" * 400}}}'}, ["data.train=rows.jsonl"], "nests over 50"),
        ({"rows.json": f'[{{"text": {DEEP}}}]'}, ["data.train=rows.json"], "rows.json:1: this row nests"),
        ({"rows.jsonl": f'{{"text": {"1" * 9000}}}'}, ["data.train=rows.jsonl"], "thousands of digits"),
        ({"ds.json": f'{{"a":\n{DEEP}}}'}, ["deepspeed=ds.json"], "ds.json:2: this nests over 50"),
        ({}, [f"args={DEEP}"], "nests over 50"),
        ({}, [f"data.preprocess.text={'clean(' * 3000}text{')' * 3000}"], "nests over 50 calls"),
        ({}, ["training" + ".a" * 3000 + "=1"], "has 3001 parts, and the most is 50"),
        ({}, ["sweep.grid={training" + ".a" * 300 + ": [1]}"], "has 301 parts"),
        ({}, [f"name={'${' * 3000}a{'}' * 3000}"], "name"),
        ({"exp.yaml": f"extends: base.yaml\nenv:\n{CHAIN}  V3000: a"}, [], "over 50 levels deep"),
        ({"exp.yaml": f"extends: base.yaml\nenv:\n  V0: abc\n{DOUBLING}"}, [], "expands without bound"),
        ({"exp.yaml": "# " + "x" * 3_000_000}, [], "past the limit of 2 MiB"),
        (
            {"exp.yaml": "extends: 0.yaml", "30.yaml": "{}"}
            | {f"{n}.yaml": f"extends: [{n + 1}.yaml, {n + 1}.yaml]" for n in range(30)},
            [],
            "over 200 files",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_oversized_input_is_refused(project, files, overrides, said):
    project.sft()
    for name, text in files.items():
        project.write(name, text)
    assert said in "\n".join(project.problems(*overrides, local=True))


def test_a_row_with_long_arguments_as_json_text_is_refused_if_they_nest_too_deep(project):
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": DEEP}}]}
    project.sft()
    project.write("rows.jsonl", json.dumps({"messages": [{"role": "user", "content": "a"}, call]}))
    assert "rows.jsonl:1" in project.problems("data.train=rows.jsonl", local=True)[0]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv", "rows.txt"])
def test_a_huge_line_is_refused_without_being_held(project, name):
    project.sft()
    with (project.dir / name).open("w") as file:
        file.write("[" * name.endswith(".json") + '{"text": "')
        file.writelines(["x" * 10_000_000] * 20)
    tracemalloc.start()
    try:
        assert "past the limit of 32,000,000 characters" in project.problems(f"data.train={name}", local=True)[0]
        assert tracemalloc.get_traced_memory()[1] < 150_000_000
    finally:
        tracemalloc.stop()
        (project.dir / name).unlink()


def on_a_terminal(*args):
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "jobctl", *args], stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal
    ):
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(screen, 65536)
    os.close(screen)
    return shown.decode()


def test_escape_sequences_reach_the_terminal_only_with_raw(project):
    trick = "\x1b]0;title\x07\x1b[8m\x9b2J"
    project.script(f"print({trick!r})\nraise ValueError({trick!r})")
    run = project.finish(project.submit(f"name=a{trick}", f"args=[{json.dumps(trick)}]", local=True), "failed")
    commands = [
        "status",
        "show",
        "why",
        "logs",
        "logs --job",
        "logs -a",
        "watch --once",
        "usage",
        "wait",
        "cancel " + run.id,
    ]
    for words in [
        *map(str.split, commands),
        ["show", trick],
        ["plan", "exp.yaml", f"name={trick}", "--local", "--full"],
    ]:
        shown = on_a_terminal(*words)
        assert not any(part in shown for part in ("\x1b]", "\x07", "\x1b[8m", "\x9b")), words
    assert trick in on_a_terminal("logs", "--raw")


def test_watch_holds_no_more_of_a_long_run_than_it_shows(project):
    project.countdown("args: {steps: 1, step-seconds: 0}")
    run = project.finish(project.submit(local=True))
    lines = (json.dumps({"step": step, "loss": 1 / step, "grad_norm": 0.5}) + "\n" for step in range(1, 11_000))
    Path(run.dir, "attempts/1/curves.jsonl").write_text("".join(lines))
    next(jobctl.watch(run.id))
    tracemalloc.start()
    try:
        frames = jobctl.watch(run.id)
        assert len(next(frames)[0].loss_curve) == 400
        assert tracemalloc.get_traced_memory()[0] < 150_000
    finally:
        tracemalloc.stop()
