"""Each mistake is refused before anything is queued, with its line and its remedy."""

import json

import pytest

import jobctl

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: "train-*"}, {split: validation, path: "validation-*"}]
- config_name: socratic
  data_files: [{split: train, path: "train-*"}]
dataset_info:
- config_name: main
  features: [{name: sum, dtype: string}, {name: result, dtype: string}]
---"""
# The line of exp.yaml, where the mistake is reported, and words of its cause and of its remedy.
MISTAKES = [
    ("training: {learning_rte: 1e-5}", "exp.yaml:2", "not an argument of SFTConfig", "did you mean learning_rate?"),
    ("training: {learning_rate: -2e5}", "exp.yaml:2", "cannot be -200000", "0 or more"),
    ("training: {max_steps: '1,000'}", "exp.yaml:2", "must be a whole number", "without quotes"),
    ("training: {adam_beta2: 999}", "exp.yaml:2", "cannot be 999", "from 0 to 1"),
    ("training: {optim: adamw}", "exp.yaml:2", "cannot be 'adamw'", "did you mean adamw_torch?"),
    ("training: {lr_scheduler_type: cosin}", "exp.yaml:2", "cannot be 'cosin'", "did you mean cosine?"),
    ("training: {packing_strategy: bdf}", "exp.yaml:2", "cannot be 'bdf'", "bfd"),
    ("training: {beta: 0.1}", "exp.yaml:2", "not an argument of SFTConfig", "name"),
    ("training: {bf16: true, fp16: true}", "exp.yaml:2", "both on", "choose one"),
    ("training: {global_batch_size: 10, per_device_train_batch_size: 4}", "exp.yaml:2", "global_batch_size", "8"),
    ("training: {output_dir: out}", "exp.yaml:2", "conflicts", "remove it"),
    ("training: {push_to_hub: true}", "exp.yaml:2", "needs a name", "hub_model_id"),
    ("training: {save_steps: 1, max_steps: 1000000}\nmodel: {name: lab/large}", "exp.yaml:2", "GiB free", "scratch"),
    ("training: {max_grad_norm: 0.5}\ndeepspeed: {gradient_clipping: 1.0}", "exp.yaml:2", "DeepSpeed's", "auto"),
    ("training: {bf16: true}\ndeepspeed: {bf16: {enabled: false}}", "exp.yaml:2", "DeepSpeed's", "auto"),
    ("deepspeed: zero4", "exp.yaml:2", "no DeepSpeed preset", "did you mean"),
    ("resources: {partition: gpus}", "exp.yaml:2", "does not have", "did you mean gpu?"),
    ("resources: {partition: [gpu, scavanger]}", "exp.yaml:2", "does not have", "did you mean scavenger?"),
    ("resources: {account: roots}", "exp.yaml:2", "not one of yours", "did you mean root?"),
    ("resources: {account: lab}", "exp.yaml:2", "not one of yours", "root"),
    ("resources: {qos: high}", "exp.yaml:2", "may not use", "normal"),
    ("resources: {time: 2d}", "exp.yaml:2", "partition gpu allows 1d", "set time: 1-00:00:00"),
    ("resources: {time: 5h, partition: [scavenger, urgent]}", "exp.yaml:2", "allows 4h", "set time: 04:00:00"),
    ("resources: {time: 1h, time_min: 2h}", "exp.yaml:2", "longer than time", "shortest stay"),
    ("resources: {gpu_type: h100}", "exp.yaml:2", "does not have", "a100"),
    ("resources: {gpus_per_node: 8}", "exp.yaml:2", "have 4", "set gpus_per_node: 4 and nodes: 2"),
    ("resources: {nodes: 5}", "exp.yaml:2", "has 4 such nodes", "set nodes: 4"),
    ("resources: {gpus_per_node: 4, cpus_per_gpu: 16}", "exp.yaml:2", "have 32", "set cpus_per_gpu: 8"),
    ("resources: {memory: 1T}", "exp.yaml:2", "have 250G", "set memory: 250G"),
    ("resources: {constraint: 40gb}", "exp.yaml:2", "no node", "80gb"),
    ("evaluation: {resources: {time: 3d}}", "exp.yaml:2", "evaluation.resources.time", "set time"),
    ("evaluation: {metrics: [blue]}", "exp.yaml:2", "cannot be 'blue'", "did you mean bleu?"),
    ("cluster: ./stale.yaml", "stale.yaml:2", "does not have", "gpu, killable"),
    ("cluster: ./unbuilt.yaml", "unbuilt.yaml:1", "not a virtual environment", "uv sync"),
    ("cluster: ./offline.yaml\nmodel: {name: lab/base}", "exp.yaml:3", "not downloaded", "jobctl prefetch exp.yaml"),
    ("model: {name: lab/bsae}", "exp.yaml:2", "the hub has no lab/bsae", "correct the name"),
    ("model: {name: lab/gated}", "exp.yaml:2", "is gated", "HF_TOKEN"),
    ("model: {name: lab/base, revision: v2}", "exp.yaml:2", "no such revision", "a branch"),
    ("model: {name: lab/gguf}", "exp.yaml:2", "no config.json", "transformers' format"),
    ("model: {name: lab/t5}", "exp.yaml:2", "encoder-decoder", "task: seq2seq"),
    ("model: {name: lab/bare}", "exp.yaml:2", "no tokenizer", "tokenizer_path"),
    ("model: {name: lab/base}\ndata: {train: chat.jsonl}", "chat.jsonl:1", "no chat template", "model.chat_template"),
    ("model: {chat_template: '{% for m in messages %}'}", "exp.yaml:2", "chat template fails", "Jinja"),
    ("model: {name: ./no-such-folder}", "exp.yaml:2", "does not exist", "relative path"),
    ("data: {train: data/trian.jsonl}", "exp.yaml:2", "does not exist", "did you mean train.jsonl?"),
    ("task: dpo\ndata: {eval: null}", "data/train.jsonl:1", "prompt, completion", "chosen"),
    ("data: {train: lab/sum}", "exp.yaml:2", "the hub has no lab/sum", "correct the name"),
    ("data: {train: lab/sums}", "exp.yaml:2", "several configs", "config: main"),
    ("data: {train: {name: lab/sums, config: main}}", "exp.yaml:2", "sum, result", "data.columns"),
    ("data: {eval: {name: lab/sums, config: main, split: test}}", "exp.yaml:2", "no split test", "validation"),
]


@pytest.fixture
def lab(project, slurm, hub, tiny_model, monkeypatch):
    monkeypatch.delenv("JOBCTL_CLUSTER")
    config = json.loads((tiny_model / "config.json").read_text())
    tokenizer = {"tokenizer_config.json": "{}"}
    large = {
        "model_type": "llama",
        "vocab_size": 32000,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    }
    for name, files in {
        "base": {"config.json": json.dumps(config), **tokenizer},
        "large": {"config.json": json.dumps(large), **tokenizer},
        "t5": {"config.json": '{"model_type": "t5", "is_encoder_decoder": true}', **tokenizer},
        "bare": {"config.json": json.dumps(config)},
        "gguf": {"model.gguf": ""},
        "sums": {"README.md": CARD},
    }.items():
        hub.add(f"lab/{name}", files)
    hub.gated.add("lab/gated")
    project.write("stale.yaml", "device: cpu\nresources: {partition: volta}")
    project.write("unbuilt.yaml", "uv: .")
    project.write("offline.yaml", "offline: true")
    project.write("chat.jsonl", '{"messages": [{"role": "user", "content": "a"}]}')
    project.wrap(monkeypatch, "sbatch", f'[[ $1 == --test-only ]] || touch {project.dir}/queued; exec $real "$@"')
    return project


@pytest.mark.parametrize(("line", "where", "cause", "remedy"), MISTAKES, ids=[mistake[0][:60] for mistake in MISTAKES])
def test_a_mistake_is_refused_before_anything_is_queued(lab, tiny_model, line, where, cause, remedy):
    lab.sft(tiny_model, line)
    with pytest.raises(jobctl.InputError) as caught:
        lab.submit()
    (problem,) = caught.value.problems
    assert problem.where == where, problem
    assert cause in problem.cause
    assert remedy in problem.remedy
    assert not (lab.dir / "queued").exists()
    assert not (lab.home / "runs").exists()


def test_a_sound_experiment_has_no_note_and_asks_only_for_the_commit_once_the_answers_are_cached(lab, hub, monkeypatch):
    lab.sft("lab/base", "resources: {nodes: 2, gpus_per_node: 4, gpu_type: a100, account: root, qos: normal, time: 1d}")
    lab.home.mkdir()
    assert lab.plan().notes == []
    hub.requests.clear()
    for command in ("sinfo", "sacctmgr", "scontrol"):
        lab.wrap(monkeypatch, command, "exit 1")
    assert (lab.plan().notes, hub.requests) == ([], ["/api/models/lab/base/revision/main"])


def test_a_cached_limit_is_asked_for_again_before_it_refuses(lab, slurm, tiny_model):
    lab.sft(tiny_model, "resources: {partition: urgent, time: 2h}")
    lab.home.mkdir()
    assert "allows 1h" in lab.problems()[0]
    slurm("scontrol", "update", "PartitionName=urgent", "MaxTime=03:00:00")
    try:
        assert lab.plan().notes == []
    finally:
        slurm("scontrol", "update", "PartitionName=urgent", "MaxTime=01:00:00")


def test_what_a_sites_plugin_accepts_is_not_refused(lab, tiny_model, monkeypatch):
    lab.sft(tiny_model, "resources: {partition: any-gpu}")
    lab.wrap(monkeypatch, "sbatch", 'exec $real "${@/any-gpu/gpu}"')
    assert lab.plan().notes == []


def test_plan_forecasts_each_partition_that_fits_and_notes_those_that_do_not(lab, tiny_model):
    lab.sft(tiny_model, "resources: {partition: [gpu, urgent], time: 2h}\nevaluation: {slurm_eval: false}")
    plan = lab.plan()
    others = [(name, False) for name in ("scavenger", "killable", "killgrace", "whole", "defcpu")]
    assert [(start["partition"], start["chosen"]) for start in plan.starts] == [("gpu", True), *others]
    assert all(start["expected_start"] > "2026" for start in plan.starts)
    assert plan.notes == ["resources.time is 2h, but partition urgent allows 1h, so it will not start there"]
    assert "--partition=gpu,urgent" in plan.script
    assert "preemptable" in lab.cli("plan", "exp.yaml").stdout


def test_a_home_on_the_login_nodes_own_disk_is_refused_if_the_nodes_are_other_machines(lab, tiny_model, monkeypatch):
    lab.sft("lab/base")
    monkeypatch.setenv("JOBCTL_HOME", "/dev/shm/jobctl")
    assert lab.plan().notes == []
    lab.wrap(monkeypatch, "sinfo", '$real "$@" | sed s/127.0.0.1/node7/')
    assert any(each.startswith("JOBCTL_HOME: the run's folder") and "cannot see" in each for each in lab.problems())


def test_without_an_answer_the_checks_are_notes_and_no_check_skips_them(lab, monkeypatch):
    lab.sft("lab/bsae", "resources: {partition: gpus}")
    assert lab.plan(check=False).notes == []
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    lab.wrap(monkeypatch, "scontrol", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert ["not checked" in note for note in lab.plan().notes] == [True, True]
