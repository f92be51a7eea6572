"""Adapters, special tokens, other runs' weights and images."""

import json
import shutil
from pathlib import Path

import pytest
from weights import completion_loss, largest_difference

import jobctl

pytestmark = pytest.mark.full
LORA = """
    model: {lora: {r: 4, target_modules: all-linear}, merge_lora: true}
    training: {learning_rate: 1e-2, max_steps: 6, save_steps: 3}
"""


def test_lora_under_zero3_equals_plain_data_parallelism_and_the_best_is_merged(project, train, tiny_model):
    project.sft(tiny_model, LORA + "    resources: {gpus: 2}")
    sharded = train(
        "deepspeed=zero3",
        "evaluation.slurm_eval=false",
        "training.load_best_model_at_end=true",
        "evaluation.metrics=[loss, f1]",
        "evaluation.generation.max_new_tokens=4",
    )
    plain = train("data.eval=null")
    assert sharded.model == f"{sharded.best.path}/merged"
    assert largest_difference(sharded.model, plain.model) < 1e-4
    assert largest_difference(plain.model, tiny_model) > 1e-2
    loss = sharded.evaluations[-1].metrics["loss"]
    for folder in (sharded.model, Path(sharded.dir, "model/adapter")):
        assert completion_loss(folder, "data/valid.jsonl") == pytest.approx(loss, abs=1e-4)


def test_qlora_trains_quantized_weights_and_resumes_exactly(project, train, tiny_model):
    project.write(
        "look.py",
        "from transformers import TrainerCallback\nclass Look(TrainerCallback):\n"
        "    def on_train_begin(self, *_, model, **__): print(model)",
    )
    project.sft(tiny_model, LORA + "    trainer: {callbacks: look.py:Look}")
    first = train("model.quantization=4bit", "deepspeed=zero2")
    assert "Linear4bit" in project.output(first)
    assert "autograd kernel was not registered" not in project.output(first)
    assert first.evaluations[1].metrics["loss"] < first.evaluations[0].metrics["loss"]
    uninterrupted = shutil.copytree(first.model, project.home / "uninterrupted")
    assert largest_difference(project.finish(jobctl.resume(first.id, from_step=3)[0]).model, uninterrupted) == 0


def test_added_tokens_get_embeddings_and_a_later_run_starts_from_the_best_adapter(project, train, tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    project.sft(tiny_model, "training: {learning_rate: 1e-2, max_steps: 4}\nevaluation: {slurm_eval: false}")
    model = ["model.lora={}", "model.special_tokens=[<think>, </think>]", "model.class=LlamaForCausalLM"]
    first = train("name=first", *model, "data.preprocess={completion: 'join(\"<think>\", completion)'}")
    project.write("data/train.jsonl", json.dumps({"prompt": "<think>a", "chosen": "b", "rejected": "c"}))
    second = train(
        "task=dpo", "model.name=run:first@best", "data.eval=null", "training.learning_rate=0", "deepspeed=zero3"
    )

    assert second.origin == {"model": {"run": first.id, "step": 4}}
    tokenizer = AutoTokenizer.from_pretrained(second.model)
    assert len(tokenizer.encode("<think></think>")) == 2
    assert (
        AutoModelForCausalLM.from_pretrained(second.model).lm_head.out_features
        == len(tokenizer)
        == len(AutoTokenizer.from_pretrained(tiny_model)) + 2
    )
    rows = [json.loads(line) for line in Path("data/valid.jsonl").read_text().splitlines()]
    project.write(
        "thought.jsonl", "\n".join(json.dumps(row | {"completion": "<think> " + row["completion"]}) for row in rows)
    )
    assert completion_loss(second.model, "thought.jsonl") == pytest.approx(
        first.evaluations[0].metrics["loss"], abs=1e-4
    )


def test_images_reach_the_model_through_its_processor(project, train, tiny_model):
    import transformers
    from PIL import Image

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model, extra_special_tokens={"image_token": "<image>"})
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=len(tokenizer)),
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    transformers.set_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained("seeing")
    template = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}"
        "{% endfor %}{{ eos_token if m.role == 'assistant' else ':' }}{% endfor %}"
    )
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    options = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(pictures, tokenizer, chat_template=template, **options).save_pretrained("seeing")
    rows = []
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(project.write(f"pictures/{colour}.png", ""))
        turns = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": f" {colour}"}]
        rows.append(json.dumps({"image": f"{colour}.png", "prompt": turns[:1], "completion": turns[1:]}))
    project.write("pictures/rows.jsonl", "\n".join(rows * 4))
    settings = """
        data: {train: pictures/rows.jsonl, eval: pictures/rows.jsonl}
        training: {learning_rate: 3e-3, lr_scheduler_type: constant, max_steps: 150}
        evaluation: {metrics: [exact_match, loss], generation: {max_new_tokens: 4}}
    """
    project.sft("./seeing", settings)
    assert train().evaluations[0].metrics["exact_match"] == 1  # only the image tells the two apart
