"""Precision, adapters and the order of rows, where the libraries alone go silently wrong."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from project import REPOSITORY
from weights import completion_loss, largest_difference, weights_in

import jobctl

full = pytest.mark.full
LOOK = """
    from transformers import TrainerCallback

    class Look(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            print("trained in", {str(each.dtype) for each in model.parameters() if each.requires_grad})
"""
# Unsloth needs a GPU. This has its defaults and its signatures, over plain PEFT.
UNSLOTH = """
    import peft, transformers

    class FastLanguageModel:
        def from_pretrained(model_name, max_seq_length, dtype=None, quantization_config=None, **options):
            print("unsloth got", dtype, quantization_config and quantization_config.bnb_4bit_quant_type)
            return transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype), None

        def get_peft_model(model, r=16, lora_alpha=16, random_state=0, **options):
            modules = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
            options = {"task_type": "CAUSAL_LM", "target_modules": modules} | options
            return peft.get_peft_model(model, peft.LoraConfig(r=r, lora_alpha=lora_alpha, **options))
"""


@full
def test_bfloat16_keeps_small_updates_and_resumes_exactly(project, train, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    project.sft(tiny_model, "training: {learning_rate: 1e-6, max_steps: 4, save_steps: 2}\ndata: {eval: null}")
    first = train("model.dtype=bfloat16")
    before, after = (weights_in(folder)["model.layers.0.mlp.up_proj.weight"] for folder in (tiny_model, first.model))
    assert float((before != after).float().mean()) > 0.99
    assert float((before - after).abs().max()) < 1e-5
    assert AutoModelForCausalLM.from_pretrained(first.model).dtype == torch.bfloat16
    uninterrupted = shutil.copytree(first.model, project.home / "uninterrupted")
    assert largest_difference(project.finish(jobctl.resume(first.id, from_step=2)[0]).model, uninterrupted) == 0


@full
@pytest.mark.parametrize("setting", ["model.special_tokens=[<new>]", "model.quantization=4bit"])
def test_all_that_lora_trains_has_float32_weights(project, train, tiny_model, setting):
    project.write("look.py", LOOK)
    project.sft(tiny_model, "model: {lora: {r: 4}, dtype: bfloat16}\ntrainer: {callbacks: look.py:Look}")
    details = train(setting, "training.max_steps=2")
    assert "trained in {'torch.float32'}" in project.output(details)
    assert details.evaluations[0].state == "completed"


@full
@pytest.mark.parametrize("spare_rows", [0, 8])
def test_lora_trains_and_saves_the_new_rows_of_a_larger_tokenizer(project, train, tiny_model, spare_rows):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.resize_token_embeddings(len(tokenizer) + spare_rows)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained("larger")
    project.write("new.jsonl", json.dumps({"prompt": "Say it:", "completion": "<new>"}))
    settings = """
        model: {tokenizer_path: ./larger, lora: {r: 1, modules_to_save: [norm]}, merge_lora: true}
        data: {train: new.jsonl, eval: new.jsonl}
        training: {learning_rate: 3e-2, max_steps: 12}
    """
    project.sft("./base", settings)
    details = train()
    saved_names = weights_in(details.latest.path).keys()
    for module in ("embed_tokens", "lm_head"):
        assert any(module in name.split(".") for name in saved_names)
    assert details.evaluations[0].metrics["loss"] == pytest.approx(
        completion_loss(details.model, "new.jsonl"), abs=1e-4
    )
    assert details.evaluations[0].metrics["loss"] < 0.1


@full
def test_unsloth_gets_its_settings_and_its_adapter_is_evaluated_as_saved(project, train, tiny_model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.write("site/unsloth.py", UNSLOTH).parent))
    settings = """
        model: {unsloth: true, lora: {}, special_tokens: [<new>], dtype: float32, merge_lora: true}
        data: {long_rows: drop}
        training: {learning_rate: 3e-3, max_steps: 10, max_length: 21}
    """
    project.sft(tiny_model, settings)
    details = project.finish(project.submit(local=True, check=False))
    saved = json.loads(Path(details.latest.path, "adapter_config.json").read_text())
    assert (saved["r"], len(saved["target_modules"]), saved["modules_to_save"]) == (16, 7, ["embed_tokens", "lm_head"])
    assert "unsloth got torch.float32" in project.output(details)
    assert all(line.endswith("<eos>⟧") for line in project.output(details).splitlines() if "  sample " in line)

    short = [line for line in Path("data/valid.jsonl").read_text().splitlines() if _tokens(tiny_model, line) <= 21]
    project.write("short.jsonl", "\n".join(short))
    scored = details.evaluations[0].metrics["loss"]
    assert scored == pytest.approx(completion_loss(details.model, "short.jsonl"), abs=1e-4)


def _tokens(model, line):
    from tokenizers import Tokenizer

    return len(Tokenizer.from_file(f"{model}/tokenizer.json").encode("".join(json.loads(line).values())).ids) + 1


def test_unsloth_is_given_a_quantization_mapping(tiny_model, project, monkeypatch, capsys):
    from jobctl.ranks.worker import with_unsloth

    monkeypatch.syspath_prepend(project.write("site/unsloth.py", UNSLOTH).parent)
    settings = dict.fromkeys(("revision", "trust_remote_code")) | {"name": str(tiny_model), "lora": {}}
    with_unsloth.load_model(settings | {"quantization": {"bnb_4bit_quant_type": "fp4"}}, "bfloat16", None)
    del sys.modules["unsloth"]
    assert "unsloth got torch.bfloat16 fp4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("modules", "words"), [(["q_proj"], "which the model lacks"), (["q_proj", "k_proj", "v_proj"], "lacks")]
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_model, tmp_path, modules, words):
    import peft
    from transformers import AutoModelForCausalLM

    from jobctl.ranks.failure import Failure
    from jobctl.ranks.worker import adapters

    def adapted(targets):
        model = AutoModelForCausalLM.from_pretrained(tiny_model)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))

    adapted(["q_proj", "v_proj"]).save_pretrained(tmp_path / "adapter")
    with pytest.raises(Failure, match=words):
        adapters.load_weights(adapted(modules), tmp_path / "adapter")


@full
@pytest.mark.parametrize("preset", ["none", "zero2"])
def test_seq2seq_trains_alike_however_a_step_is_divided(project, train, tiny_model, preset):
    rows = [{"prompt": f"The boat {n}.", "completion": "red " * (1 + n * n % 23)} for n in range(16)]
    project.write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    settings = f"""
        task: seq2seq
        model: {{tokenizer_path: {tiny_model}, config: {{dropout_rate: 0}}}}
        data: {{train: rows.jsonl, eval: null}}
        training: {{optim: sgd, learning_rate: 0.1, max_steps: 4, global_batch_size: 8}}
    """
    project.sft(REPOSITORY / "jobs/samples/t5.json", settings)
    whole = train()
    divided = train("resources.gpus=2", "training.per_device_train_batch_size=2", f"deepspeed={preset}")
    assert json.loads(Path(whole.model, "config.json").read_text())["dropout_rate"] == 0
    ours = weights_in(whole.model)
    theirs = weights_in(divided.model)  # DeepSpeed saves tied weights twice
    assert max(float((ours[name] - theirs[name]).abs().max()) for name in ours) < 1e-5
    assert divided.loss == pytest.approx(whole.loss, abs=1e-5)


@full
@pytest.mark.parametrize("strategy", ["batch_rebalance", "group_by_length"])
def test_a_sampler_by_length_follows_the_seed_and_resumes_in_the_second_epoch(project, train, steady_model, strategy):
    training = f"{{train_sampling_strategy: {strategy}, learning_rate: 3e-3, max_steps: 10, save_steps: 8}}"
    project.sft(steady_model, f"training: {training}\ndata: {{eval: null}}\nresources: {{gpus: 2}}")
    first = train("training.global_batch_size=32")
    uninterrupted = shutil.copytree(first.model, project.home / "uninterrupted")
    assert largest_difference(project.finish(jobctl.resume(first.id, from_step=8)[0]).model, uninterrupted) == 0
    assert largest_difference(train("training.global_batch_size=32", "training.seed=7").model, uninterrupted) > 1e-4


def test_model_config_reaches_the_model_under_an_older_name_too(tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM

    from jobctl.ranks.failure import Failure
    from jobctl.ranks.worker import models

    folder = shutil.copytree(tiny_model, tmp_path / "older")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 100.0}))
    keys = "revision trust_remote_code attn_implementation quantization from_scratch special_tokens tokenizer_path"

    def loaded(**overrides):
        settings = dict.fromkeys(keys.split()) | {"name": str(folder), "config": overrides}
        return models.load_model(AutoModelForCausalLM, settings, None, None, {"dtype": "auto"})

    model = loaded(attention_dropout=0.3, rope_theta=5.0)
    assert (model.model.layers[0].self_attn.attention_dropout, model.config.rope_parameters["rope_theta"]) == (0.3, 5)
    with pytest.raises(Failure, match=r"model\.config\.dropuot is not a value of LlamaConfig"):
        loaded(dropuot=0.1)
