import shutil

from rich.cells import cell_len
from stored_runs import STORED, Record

import jobctl
from jobctl.core.store import files


def scored_run(home, id_, name, sha256=None, **settings):
    record = Record(home, id_, name=name).trained(1)
    for folder in ("evals", "checkpoints"):
        shutil.copytree(STORED / folder, record.dir / folder)
    launch = files.read_json(record.dir / "launches/1/launch.json")
    launch["experiment"]["training"] |= settings
    files.write_json(record.dir / "launches/1/launch.json", launch)
    spec = files.read_json(record.dir / "launches/1/spec.json")
    (file,) = spec["eval_data"][""][0]["files"]
    file |= {"path": f"/data/{id_}/valid.jsonl", "sha256": sha256 or file["sha256"]}
    files.write_json(record.dir / "launches/1/spec.json", spec)


def test_unrelated_runs_are_named_and_every_setting_is_whole_at_80_columns(project):
    many = {f"a_rather_long_setting_{number}": f"value-{number}" for number in range(8)}
    scored_run(project.home, "my000000001", "baseline", learning_rate=0.001)
    scored_run(project.home, "my000000002", "with-many-changes", learning_rate=0.002, **many)
    lines = project.cli("compare", "baseline", "with-many-changes").stdout.splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert lines[1].split()[:2] == ["my000000001", "baseline"]
    at = lines.index("training.learning_rate")
    assert lines[at + 1 : at + 4] == ["  0.001  baseline", "  0.002  with-many-changes", "only in with-many-changes"]
    assert lines[at + 4 : at + 12] == [f"  training.{key}: {value}" for key, value in many.items()]


def test_scores_from_other_data_are_pointed_out_and_a_copy_of_the_data_is_not(project):
    scored_run(project.home, "a", "first")
    scored_run(project.home, "b", "copied")
    scored_run(project.home, "c", "edited", sha256="0" * 64)
    assert jobctl.compare(["a", "b"]).same_data
    before, _, after = project.cli("compare", "a", "b", "c").stdout.partition("come from different data")
    assert "NAME" in before
    assert [line.rpartition(": ")[2] for line in after.splitlines()[1:]] == ["first, copied", "edited"]
