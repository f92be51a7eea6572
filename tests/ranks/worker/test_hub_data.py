import json
from pathlib import Path

import pytest
from weights import largest_difference

import jobctl

STREAMED = """
    data: {train: lab/colours, eval: null, streaming: true, shuffle_buffer: 2}
    training: {max_steps: 4, save_steps: 2, per_device_train_batch_size: 2, learning_rate: 3e-3}
"""


def rows(colour):
    return {"train.jsonl": "\n".join(json.dumps({"text": f"Sky {number} is {colour}."}) for number in range(24))}


@pytest.mark.full
def test_a_resume_and_a_rerun_read_the_commit_that_the_run_began_with(project, train, tiny_model, hub, tmp_path):
    hub.add("lab/colours", rows("blue"))
    project.sft(tiny_model, STREAMED)
    first = train()
    weights = Path(first.model).rename(tmp_path / "first")
    hub.move_on("b" * 40)
    hub.add("lab/colours", rows("green"))

    jobctl.resume(first.id, from_step=2)
    assert largest_difference(project.finish(first).model, weights) == 0

    project.cli("export", first.id, "-o", "run.zip")
    (plan,) = jobctl.rerun("run.zip", dry_run=True)
    assert [
        (difference.name, difference.detail, difference.held)
        for difference in plan.differences
        if difference.kind == "data"
    ] == [("lab/colours", f"has moved from {'a' * 12} to {'b' * 12}", True)]
    (again,) = jobctl.rerun(first.id)
    assert largest_difference(project.finish(again).model, weights) == 0
    assert jobctl.diff(first.id, again.id).data == []

    today = train()
    assert largest_difference(today.model, weights) > 1e-4
    (change,) = jobctl.diff(first.id, today.id).data
    assert (change.a[-40:], change.b[-40:]) == ("a" * 40, "b" * 40)


@pytest.mark.full
def test_a_run_that_failed_on_its_data_resumes_with_the_mended_commit(project, train, tiny_model, hub):
    hub.add("lab/colours", {"train.jsonl": json.dumps({"txet": "The sky is blue."})})
    project.sft(tiny_model, STREAMED)
    failed = train("data.streaming=false", "data.shuffle_buffer=null", state="failed")
    assert failed.cause == "bad_data"
    hub.move_on("b" * 40)
    hub.add("lab/colours", rows("blue"))
    jobctl.resume(failed.id)
    assert project.finish(failed).step == 4
