"""A home that commit 29f7a32 wrote on the test cluster, with what that release said of it.

It holds a run that was resumed and then given another evaluation, a sweep, a pipeline and an export.
Only the release's copy of itself is left out.
"""

import json
import tarfile
from pathlib import Path

import pytest

import jobctl

ARCHIVE = Path(__file__).parent / "format-1-home.tar.xz"
WRITTEN_AT = "/tmp/lab/home"


@pytest.fixture(autouse=True)
def stored(project):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(project.home.parent, filter="tar")
    return project.home.parent


def leaves(value, path=""):
    """Each plain value by its path, and each list's length."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path}.length", len(value)
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


@pytest.mark.parametrize(
    ("answer", "command"),
    [
        ("status", "status --all"),
        ("show", "show resumed"),
        ("compare", "compare rates"),
        ("stages", "status stages"),
        ("usage", "usage"),
        ("logs", "logs resumed"),
    ],
)
def test_each_field_is_what_the_release_said(project, stored, answer, command):
    said_then = dict(leaves(json.loads((stored / f"answers/{answer}.json").read_text())))
    printed = project.cli(*command.split(), "--json").stdout.replace(str(project.home), WRITTEN_AT)
    said_now = dict(leaves(json.loads(printed)))
    assert {path: said_now.get(path, "missing") for path in said_then} == pytest.approx(said_then)


def test_the_checkpoints_open():
    best = jobctl.show("resumed").best
    assert json.loads(Path(best.path, "config.json").read_text()) == {"loss": 1 / 3}


@pytest.mark.parametrize("original", ["resumed", "../resumed.zip"])
def test_the_run_and_its_export_can_be_repeated(project, original):
    project.write("clusters/here.yaml", "device: cpu")
    (queued,) = project.json("rerun", original, "--cluster", "here", "--local")["runs"]
    again = jobctl.wait(queued["id"])
    assert (again.state, again.best.step) == ("completed", 3)


def test_the_export_is_the_run(project):
    difference = project.json("diff", "resumed", "../resumed.zip")
    assert (difference["settings"], difference["code"], difference["results"]) == ([], [], [])
