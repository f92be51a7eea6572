"""Prepared data and streams."""

import json
import math
import shutil
from collections import Counter

import pytest
from data_stores import store_of
from project import REPOSITORY
from weights import largest_difference

import jobctl
from jobctl.core.data.formats import Reader
from jobctl.core.store.spec import DataFile, DataSource


@pytest.fixture
def store(tmp_path):
    """Makes the store of one rank, for sources of numbered lines."""
    from jobctl.ranks.worker import ranks

    def source(name, rows, weight=None):
        paths = [tmp_path / f"{name}{part}.txt" for part in range(2)]
        for part, path in enumerate(paths):
            path.write_text("\n".join(f"{name}{n}" for n in range(part, rows, 2)))
        data_files = [DataFile(str(path), path.stat().st_size, 0, None, None) for path in paths]
        if weight:
            return DataSource(name, data_files, options={"weight": weight})
        return DataSource(name, data_files)

    def make(*sources, **data):
        return store_of(tmp_path, [source(*each) for each in sources], data)

    with ranks.alone():
        yield make


STREAMS = []


def stream(store, rank=0, size=1, state=None):
    from jobctl.ranks.worker.data.stream import Stream

    def prepare(records, _):
        return [record["text"] for record in records], []

    stored_state = json.loads(json.dumps(state))
    opened = Stream(store, prepare, 0, rank, size, stored_state)
    STREAMS.append(opened)
    return opened


def finish_reading_ahead():
    """Waits for every stream so far, since each has a thread that goes on after its last `take`."""
    for opened in STREAMS:
        opened._following.result()


def test_the_held_out_rows_are_as_many_as_asked_and_never_trained_on(store):
    data_store = store(("a", 70), ("b", 30), holdout=0.1, eval_preprocess=[{"text": "join('held', text)"}])
    training = data_store.training_rows()["text"][:]
    held = data_store.evaluation_rows()[""]["text"][:]
    assert (len(training), len(held)) == (90, 10)
    assert len({*training, *(text.removeprefix("held ") for text in held)}) == 100

    data_store = store(("a", 200), holdout=0.1, streaming=True)
    held = set(data_store.evaluation_rows()[""]["text"])
    not_held = {f"a{n}" for n in range(200)} - held
    assert not_held
    assert set(stream(data_store).take(400)) == not_held
    assert 10 < len(held) < 30


def test_weights_set_each_sources_share(store):
    sources = ("a", 50, 3), ("b", 400, 1)
    for texts in (store(*sources).training_rows()["text"], stream(store(*sources, streaming=True)).take(2000)):
        assert sum(text[0] == "a" for text in texts) / len(texts) == pytest.approx(0.75, abs=0.04)


def test_the_ranks_of_a_stream_see_each_row_once_a_pass_in_a_new_order(store):
    data_store = store(("a", 100), streaming=True, shuffle_buffer=7)
    seen = [stream(data_store, rank, 2).take(100) for rank in range(2)]
    assert Counter(seen[0] + seen[1]) == {f"a{n}": 2 for n in range(100)}
    assert seen[0][:50] != seen[0][50:]


@pytest.mark.parametrize("sources", [[("a", 3000)], [("a", 31, 1), ("b", 900, 2)]])
def test_a_stream_goes_on_from_any_place_without_reading_what_came_before(store, monkeypatch, sources):
    data_store = store(*sources, streaming=True, shuffle_buffer=10)
    read = []
    lines = Reader._lines
    for place in (0, 1, 10, 155, 1499, 4321):
        first = stream(data_store, 1, 2)
        first.take(place)
        state = first.state
        following = first.take(50)
        finish_reading_ahead()
        with monkeypatch.context() as patched:
            patched.setattr(Reader, "_lines", lambda reader: (read.append(line) or line for line in lines(reader)))
            read.clear()
            second = stream(data_store, 1, 2, state)
            finish_reading_ahead()
            assert 0 < len(read) <= 40  # two windows
        assert second.take(50) == following


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        "training: {packing: true, max_length: 48}\ndata: {train: JOBS/data/train.jsonl}",
        "task: dpo\nmodel: {lora: {r: 4}}\ndata: {train: JOBS/samples/preferences.jsonl}",
        "task: grpo\nrewards: [{name: regex, pattern: e}]\ntraining: {num_generations: 4, max_completion_length: 4}",
        "task: classification\nmodel: {lora: {r: 4}}\ndata: {train: JOBS/samples/colours.csv, "
        "columns: {text: body, label: colour}, labels: [black, blue, green, red, white, yellow]}",
    ],
    ids=["sft", "dpo", "grpo", "classification"],
)
def test_a_streamed_task_resumes_exactly_after_its_first_pass(project, train, tiny_model, settings):
    project.sft(tiny_model, settings.replace("JOBS", str(REPOSITORY / "jobs")))
    steps = [
        "training.max_steps=18",
        "training.save_steps=14",
        "training.learning_rate=3e-3",
        "training.global_batch_size=16",
    ]
    first = train(
        "data.streaming=true",
        "data.eval=null",
        "data.shuffle_buffer=50",
        *steps,
        "training.per_device_train_batch_size=4",
        "resources.gpus=2",
    )
    uninterrupted = shutil.copytree(first.model, project.home / "uninterrupted")
    second = project.finish(jobctl.resume(first.id, from_step=14)[0])
    assert largest_difference(second.model, uninterrupted) == 0
    assert largest_difference(second.model, first.checkpoints[0].path) > 0


@pytest.mark.full
def test_pretraining_by_epochs_takes_only_full_steps_and_saves_at_each_epochs_end(project, train, tiny_model):
    from transformers import AutoTokenizer

    stories = REPOSITORY / "jobs/samples/stories.txt"
    tokens = sum(
        len(ids) + 1 for ids in AutoTokenizer.from_pretrained(tiny_model)(stories.read_text().splitlines()).input_ids
    )
    training = "{num_train_epochs: 2, max_length: 32, global_batch_size: 21, save_strategy: epoch, save_steps: 5}"
    project.sft(tiny_model, f"task: pretrain\ndata: {{train: {stories}, eval: null}}\ntraining: {training}")
    details = train("training.logging_steps=1")
    blocks = tokens // 32
    ends = [math.ceil(epoch * blocks / 21) for epoch in (1, 2)]
    assert [checkpoint.step for checkpoint in details.checkpoints] == sorted({*ends, 5})
    history = json.loads((project.home / details.latest.path / "trainer_state.json").read_text())["log_history"]
    assert [log["num_tokens"] for log in history] == [21 * 32 * step for step in range(1, ends[1] + 1)]
