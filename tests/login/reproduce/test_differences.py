import json
import shutil
import subprocess
from pathlib import Path

from project import REPOSITORY

from jobctl import diff

PROGRAM = """
    import os, sys
    from pathlib import Path

    Path(os.environ["JOBCTL_MODEL_DIR"]).mkdir()
    Path(os.environ["JOBCTL_MODEL_DIR"], "weights.pt").write_text(sys.argv[2])
"""


def by_name(changes):
    return {change.name: (change.a, change.b) for change in changes}


def test_each_kind_of_difference_is_found_and_the_patch_applies(project, tmp_path):
    project.write("rows.txt", "one")
    project.write("old.py", "gone = True")
    project.script(PROGRAM, "args: {rate: 1, out: '${run.dir}'}\ndata: {train: rows.txt}\nbackend: local")
    a = project.finish(project.submit())
    twin = project.finish(project.submit())
    same = diff(a.id, twin.id)
    assert (same.settings, same.code, same.packages, same.data, same.same_weights) == ([], [], [], [], True)

    before = shutil.copytree(project.dir, tmp_path / "before")
    (project.dir / "old.py").unlink()
    project.write("new.py", "no_newline = True")
    project.write("rows.txt", "two")
    b = project.finish(project.submit("args.rate=2"))
    Path(b.dir, "attempts/1/packages.json").write_text(json.dumps(a.packages | {"click": "0.1"}))
    compared = diff(a.id, b.id, patch=True)
    assert by_name(compared.settings) == {"args.rate": (1, 2)}
    assert {change.path: change.change for change in compared.code} == {
        "old.py": "removed",
        "new.py": "added",
        "rows.txt": "changed",
    }
    assert by_name(compared.packages) == {"click": (a.packages["click"], "0.1")}
    assert list(by_name(compared.data)) == ["data.train"]
    assert compared.same_weights is False
    subprocess.run(["git", "apply"], input=compared.patch, text=True, cwd=before, check=True)
    assert {path.name: path.read_text() for path in before.iterdir()} == {
        path.name: path.read_text() for path in project.dir.iterdir()
    }


def test_results_are_compared_between_format_1_runs_without_their_snapshots(project):
    (stored,) = (REPOSITORY / "tests/core/store/format-1").iterdir()
    a, b = (shutil.copytree(stored, project.home / "runs" / name) for name in "ab")
    result = json.loads((b / "evals/6/result.json").read_text())
    (b / "evals/6/result.json").write_text(json.dumps(result | {"metrics": result["metrics"] | {"loss": 0.5}}))
    spec = b / "launches/1/spec.json"
    spec.write_text(spec.read_text().replace("code-6e", "code-7e"))
    compared = diff(a, b)
    assert by_name(compared.results)["best step"] == (12, 6)
    assert by_name(compared.results)["best loss"][1] == 0.5
    assert "last loss" not in by_name(compared.results)
    assert compared.code is None
