"""What a model meets that is too large for one GPU. Devices are mocked, and bytes and gathers are counted."""

import json
import math
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from weights import completion_loss, largest_difference

import jobctl

full = pytest.mark.full
FSDP = "accelerate: {distributed_type: FSDP, fsdp_config: {fsdp_version: 2, fsdp_activation_checkpointing: true}}"
# Each GPU has room for two thirds of the tiny model. The CPU and the disk stand in for the two that a rank then takes.
SMALL_GPUS = """
    import os

    if "JOBCTL_NODE_DIR" in os.environ:
        from jobctl.ranks.worker import spreading

        def placement(gpus):
            print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"], "takes", list(gpus))
            places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
            places |= {"model.layers.1": "disk", "lm_head": "cpu"}
            return {"device_map": places, "offload_folder": os.environ["JOBCTL_NODE_DIR"] + "/" + os.environ["RANK"]}

        spreading.gpu_sizes = lambda: [330_000] * 4
        spreading.placement = placement
"""
COUNT_GATHERS = """
    import deepspeed.comm
    from transformers import TrainerCallback
    from jobctl.ranks.worker.evaluation import generation

    class Count(TrainerCallback):
        def on_train_begin(self, *_, **__):
            gather, continue_batch, sizes = deepspeed.comm.allgather_fn, generation.continue_batch, []

            def counting(output, *args, **kwargs):
                sizes.append(output.nbytes)
                return gather(output, *args, **kwargs)

            def reporting(*args):
                print("gathered since the last batch:", sum(sizes))
                sizes.clear()
                made = continue_batch(*args)
                print("gathered while generating:", sum(sizes))
                return made

            deepspeed.comm.allgather_fn, generation.continue_batch = counting, reporting
"""
LOOK_AT_LOADING = """
    import os
    from trl import SFTTrainer

    def is_mapped(tensor):
        for line in open("/proc/self/maps"):
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return line.strip().endswith(".safetensors")

    class Look(SFTTrainer):
        def train(self, *args, **kwargs):
            private = sum(weight.nbytes for weight in self.model.parameters() if not is_mapped(weight))
            print("private bytes:", private)
            trained = super().train(*args, **kwargs)
            kinds = {(type(weight).__name__, str(weight.dtype)) for weight in self.model.parameters()}
            print("trained as", kinds, "recomputing:", "CheckpointWrapper" in str(self.model))
            return trained
"""


def rank_log(run, rank, attempt=1):
    return Path(run.dir, "attempts", str(attempt), f"rank-{rank}.log").read_text()


@pytest.fixture
def gpus(monkeypatch):
    """Four H100s, of which none was chosen."""
    import torch

    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 4,
        "current_device": 0,
        "set_device": None,
        "get_device_name": "NVIDIA H100",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(total_memory=80 * 10**9),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setenv("LOCAL_RANK", "2")


@full
def test_an_evaluation_job_spreads_a_model_and_scores_it_alike(project, train, tiny_model, monkeypatch):
    project.sft(tiny_model, "training: {learning_rate: 3e-3, max_steps: 2}\nevaluation: {resources: {gpus: 2}}")
    monkeypatch.setenv("PYTHONPATH", str(project.write("site/sitecustomize.py", SMALL_GPUS).parent))
    details = train()
    logs = "".join(path.read_text() for path in Path(details.dir).glob("evals/2/*/rank-*.log"))
    assert re.findall("rank .* takes .*", logs) == ["rank 0 of 1 takes [0, 1]"]
    loss = completion_loss(details.model, "data/valid.jsonl")
    assert details.evaluations[0].metrics["loss"] == pytest.approx(loss, abs=1e-4)


@full
def test_dpo_trains_under_fsdp_in_bf16_and_is_scored_with_a_spread_reference(project, train, tiny_model, monkeypatch):
    pair = {"prompt": "The boat is", "chosen": " red.", "rejected": " a lamp."}
    project.write("pairs.jsonl", f"{json.dumps(pair)}\n" * 16)
    settings = """
        task: dpo
        data: {train: pairs.jsonl, eval: pairs.jsonl}
        training: {bf16: true, learning_rate: 3e-3, max_steps: 2, logging_steps: 1}
        evaluation: {resources: {gpus: 2}, metrics: [reward_accuracy]}
    """
    project.sft(tiny_model, settings)
    monkeypatch.setenv("PYTHONPATH", str(project.write("site/sitecustomize.py", SMALL_GPUS).parent))
    details = train("accelerate={distributed_type: FSDP}", "resources.gpus=2")
    first_loss = float(re.search(r"step 1/2 +loss (\S+)", project.output(details))[1])
    assert first_loss == pytest.approx(math.log(2), abs=0.01)  # the model and its reference begin alike
    (log,) = Path(details.dir).glob("evals/2/*/rank-0.log")
    assert "takes [0, 1]" in log.read_text()
    assert details.evaluations[0].metrics == {"reward_accuracy": 1}


@full
def test_generate_spreads_a_model_over_each_pair_of_gpus(project, train, tiny_model, monkeypatch):
    project.write("prompts.txt", "\n".join(f"The boat {number}" for number in range(6)))

    def answers(*overrides):
        settings = ["generation.max_new_tokens=4", "generation.batch_size=1", *overrides]
        run = project.finish(jobctl.generate(tiny_model, "prompts.txt", settings, local=True)[0])
        return run, Path(run.dir, "generations.jsonl").read_text()

    _, whole = answers()
    monkeypatch.setenv("PYTHONPATH", str(project.write("site/sitecustomize.py", SMALL_GPUS).parent))
    run, spread = answers("resources.gpus=4")
    assert spread == whole
    taken = [re.findall("rank .* takes .*", rank_log(run, rank)) for rank in range(4)]
    assert taken == [["rank 0 of 2 takes [0, 1]"], [], ["rank 1 of 2 takes [2, 3]"], []]


def test_a_model_is_balanced_over_the_gpus_that_its_rank_has_taken(gpus, tiny_model):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.integrations.accelerate import _get_device_map

    from jobctl.ranks.worker import spreading

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 70, "vocab_size": 128_000}
    config = AutoConfig.from_pretrained(tiny_model, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    placement = spreading.placement(range(2, 4))
    assert set(_get_device_map(model, placement["device_map"], placement["max_memory"], None).values()) == {2, 3}


@full
def test_zero3_gathers_nothing_while_it_generates(project, train, steady_model):
    project.write("count.py", COUNT_GATHERS)
    settings = """
        training: {learning_rate: 3e-3, max_steps: 4, eval_steps: 2, global_batch_size: 16}
        evaluation: {slurm_eval: false, baseline: true, metrics: [f1], max_samples: 8, generation: {max_new_tokens: 6}}
    """
    project.sft(steady_model, settings)
    sharded = train("deepspeed=zero3", "resources.gpus=2", "trainer.callbacks=count.py:Count")
    counted = re.findall(r"gathered (since|while) .*: (\d+)", rank_log(sharded, 0))
    assert {int(size) for when, size in counted if when == "while"} == {0}
    assert max(int(size) for when, size in counted if when == "since") > 0
    plain = train()
    assert largest_difference(sharded.model, plain.model) < 1e-4
    samples = [Path(run.dir, "evals/4/samples.jsonl").read_text() for run in (sharded, plain)]
    assert samples[0] == samples[1]


def test_zero3_stays_sharded_where_the_whole_model_has_no_room(monkeypatch):
    import torch

    from jobctl.ranks.worker import gathering

    for name, answer in {"mem_get_info": (30, 80), "memory_reserved": 45, "memory_allocated": 35}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    model.weight.ds_numel = 13
    assert gathering.has_room_for(model)
    model.weight.ds_numel = 15
    assert not gathering.has_room_for(model)


@full
def test_fsdp_shares_the_loaded_weights_recomputes_and_resumes_exactly_in_bf16(project, train, steady_model):
    from transformers import AutoModelForCausalLM

    half = shutil.copytree(steady_model, project.dir.parent / "half")
    AutoModelForCausalLM.from_pretrained(steady_model, dtype="bfloat16").save_pretrained(half)
    project.write("look.py", LOOK_AT_LOADING)
    project.sft(half, FSDP + "\ntraining: {bf16: true, learning_rate: 3e-3, max_steps: 4, save_steps: 2}")
    first = train("resources.gpus=2", "data.eval=null", "trainer.class=look.py:Look")
    assert "private bytes: 0\n" in rank_log(first, 1)
    assert "trained as {('DTensor', 'torch.float32')} recomputing: True" in rank_log(first, 1)
    assert completion_loss(first.model, "data/valid.jsonl") < completion_loss(half, "data/valid.jsonl") - 0.1
    uninterrupted = shutil.copytree(first.model, project.home / "uninterrupted")
    assert largest_difference(project.finish(jobctl.resume(first.id, from_step=2)[0]).model, uninterrupted) == 0


@full
def test_grpo_under_fsdp_has_its_reference_on_every_rank(project, train, steady_model):
    settings = """
        task: grpo
        rewards: [exact_match]
        training: {max_steps: 1, logging_steps: 1, beta: 0.1, max_completion_length: 4, num_generations: 2}
    """
    project.sft(steady_model, settings)
    details = train("accelerate={distributed_type: FSDP}", "resources.gpus=2", "data.eval=null")
    assert float(re.search(r" kl (\S+)", project.output(details))[1]) < 1e-6


@full
def test_lora_under_fsdp_equals_plain_data_parallelism(project, train, steady_model):
    settings = """
        model: {lora: {r: 4}, merge_lora: true}
        training: {learning_rate: 1e-2, max_steps: 3, global_batch_size: 16}
        data: {eval: null}
    """
    project.sft(steady_model, settings)
    sharded = train("accelerate={distributed_type: FSDP}", "resources.gpus=2")
    assert largest_difference(sharded.model, train().model) < 1e-4
    assert largest_difference(sharded.model, steady_model) > 1e-4


@full
def test_rounds_of_generating_train_alike_under_zero3(project, train, steady_model):
    settings = """
        task: iterative_sft
        rewards: [exact_match]
        iterative: {rounds: 2, prompts: 4, generations: 2, generation: {max_new_tokens: 4}}
        training: {optim: sgd, learning_rate: 0.1, max_steps: 4, global_batch_size: 4}
        data: {eval: null}
    """
    project.sft(steady_model, settings)
    sharded = train("deepspeed=zero3", "resources.gpus=2")
    assert largest_difference(sharded.model, train().model) < 1e-4
    assert largest_difference(sharded.model, steady_model) > 1e-4


def test_fsdp1_generates_as_the_whole_model_does(tiny_model, tmp_path):
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel
    from transformers import AutoModelForCausalLM

    from jobctl.ranks.worker import gathering

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    prompt = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 4}
    expected = model.generate(**prompt)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        assert not list(model.model.embed_tokens.parameters())
        with gathering.fsdp1_root_gathered(wrapped):
            assert list(model.model.embed_tokens.parameters())
            assert torch.equal(model.generate(**prompt), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("accelerate", "backend"), [(None, "nccl"), ({"distributed_type": "FSDP"}, "cuda:nccl,cpu:gloo")]
)
def test_fsdp_can_reduce_on_the_cpu_too(gpus, monkeypatch, accelerate, backend):
    import torch

    from jobctl.ranks.worker import devices

    joined = []
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda name, **_: joined.append(name))
    spec = SimpleNamespace(device="cuda", training={}, accelerate=accelerate)
    assert devices.set_up(SimpleNamespace(spec=spec, eval_step=None, rank=2), 4, with_deepspeed=False)
    assert joined == [backend]


@pytest.mark.parametrize(("chosen", "device"), [(0, "cuda:2"), (3, "cuda:3")])
def test_a_script_votes_on_its_own_gpu(gpus, monkeypatch, chosen, device):
    import torch

    from jobctl.ranks.session.agreement import Agreement

    used = []
    on_cpu = torch.tensor
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)

    def tensor_on_cpu(values, dtype, device):
        used.append(device)
        return on_cpu(values)

    monkeypatch.setattr(torch, "tensor", tensor_on_cpu)
    for name, answer in {"is_initialized": True, "get_backend": "nccl", "all_reduce": None}.items():
        monkeypatch.setattr(torch.distributed, name, lambda *_, answer=answer, **__: answer)
    assert Agreement(2, 4).on_any_rank(True, False) == [True, False]
    assert used == [device]


@pytest.mark.parametrize(("extra", "attention"), [({}, "flash_attention_2"), ({"vision_config": {}}, None)])
def test_flash_attention_is_not_chosen_for_a_model_that_takes_images(gpus, monkeypatch, tmp_path, extra, attention):
    import torch
    import transformers

    from jobctl.ranks.worker import models

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3"} | extra))
    monkeypatch.setattr(transformers.utils, "is_flash_attn_2_available", lambda: True)
    keys = "revision trust_remote_code attn_implementation quantization from_scratch special_tokens tokenizer_path"
    settings = dict.fromkeys(keys.split()) | {"name": str(tmp_path)}
    asked_for = {}

    def from_pretrained(_, **options):
        asked_for.update(options)
        return torch.nn.Module()

    models.load_model(SimpleNamespace(from_pretrained=from_pretrained), settings, None, None, {"dtype": "bfloat16"})
    assert asked_for["dtype"] == torch.bfloat16
    assert asked_for.get("attn_implementation") == attention


@full
def test_an_evaluation_has_trainings_precision_and_batch_and_no_whole_logits(project, train, tiny_model):
    look = """
        from trl import SFTTrainer

        class Look(SFTTrainer):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.model.register_forward_hook(self.report, with_kwargs=True)

            def report(self, model, args, kwargs, output):
                print("saw", model.dtype, len(kwargs["input_ids"]), "logits" in output)
    """
    project.write("look.py", look)
    project.sft(tiny_model, "training: {bf16: true, max_steps: 1, per_device_train_batch_size: 2}")
    details = train("trainer.class=look.py:Look", "evaluation.max_samples=8")
    (log,) = Path(details.dir).glob("evals/1/*/rank-0.log")
    assert re.findall("saw .*", log.read_text()) == ["saw torch.bfloat16 2 False"] * 4


def test_doctor_runs_trls_kernel_and_reports_a_missing_compiler(monkeypatch, tmp_path):
    import trl.trainer.utils

    from jobctl.core.store.spec import Shape
    from jobctl.login.setup import health
    from jobctl.ranks.starter import probe

    probe.run_loss_kernel("cpu")
    monkeypatch.setattr(trl.trainer.utils, "selective_log_softmax", lambda logits, _: logits)
    with pytest.raises(ArithmeticError):
        probe.run_loss_kernel("cpu")

    spec = SimpleNamespace(device="cuda", train=Shape(1, 1, None, {}, {}, {}))
    view = SimpleNamespace(facts=SimpleNamespace(spec=spec, run=SimpleNamespace(doctor_dir=tmp_path / "doctor")))
    found = {"node": "n1", "gpus": {"names": ["H100"], "memory_gib": 80}, "triton": {"error": "no C compiler"}}
    (tmp_path / "doctor").mkdir()
    (tmp_path / "doctor/rank-0.json").write_text(json.dumps(found))
    (finding,) = [each for each in health.findings_of(view, may_submit=True, may_requeue=True) if each.name == "triton"]
    assert (finding.ok, finding.detail) == (False, "on n1: no C compiler")
    assert finding.remedy.startswith("modules: [gcc]")


def test_a_library_outside_the_tested_versions_is_noted(project, tiny_model, monkeypatch):
    from project import REPOSITORY

    from jobctl.login.checks import packages

    project.sft(tiny_model)
    assert not [note for note in project.plan(local=True).notes if "not tested" in note]
    monkeypatch.syspath_prepend(project.write("site/trl-1.21.0.dist-info/METADATA", "").parent.parent)
    (note,) = [note for note in project.plan(local=True).notes if "not tested" in note]
    assert note.startswith(f"{sys.executable} has trl 1.21.0")
    assert note.endswith("'trl>=1.14,<1.21'")
    declared = (REPOSITORY / "pyproject.toml").read_text()
    assert [name for name in packages.TESTED_VERSIONS if f'"{packages.requirement_for(name)}"' not in declared] == []
