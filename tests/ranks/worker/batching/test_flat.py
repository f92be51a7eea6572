"""Whatever the probe lets through must give each row the logits and gradients that it has alone."""

from types import SimpleNamespace

import pytest

SMALL = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0,
}  # fmt: skip
WINDOW = {"sliding_window": 16}  # longer than the probe's rows, and shorter than the test's
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}


def trainer_of(kind, **settings):
    import contextlib

    import torch
    import transformers
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return SimpleNamespace(
        model=model,
        model_wrapped=model,
        data_collator=DataCollatorForLanguageModeling(0),
        accelerator=SimpleNamespace(autocast=contextlib.nullcontext),
        args=SimpleNamespace(device=torch.device("cpu"), bf16=False, fp16=False, torch_compile=False),
    )


def passes_probe(trainer):
    from jobctl.ranks.worker.batching import flat

    return flat.keeps_rows_apart(trainer, flat.Kernel.ROW_BY_ROW)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("mistral", WINDOW),
        ("qwen3", WINDOW | MIXED_LAYERS | {"use_sliding_window": True}),
        ("gemma3_text", WINDOW | MIXED_LAYERS),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("phi3", WINDOW),
    ],
)
def test_flat_rows_get_the_gradients_that_they_have_alone(kind, settings):
    import torch

    from jobctl.ranks.worker.batching import flat

    trainer = trainer_of(kind, **settings)
    model = trainer.model
    assert flat.kernels_to_try(model, trainer.args) == [flat.Kernel.ROW_BY_ROW]
    assert passes_probe(trainer)

    rows = [{"input_ids": torch.randint(1, 128, (length,)).tolist()} for length in (40, 3, 17)]
    for row in rows:
        model(**trainer.data_collator([row]), num_items_in_batch=57, use_cache=False).loss.backward()
    expected = [weight.grad.clone() for weight in model.parameters()]
    model.zero_grad()
    batch = flat.collate(rows)
    with flat.attending([model], flat.Kernel.ROW_BY_ROW, flat.lengths_in(batch), "cpu"):
        model(**batch, num_items_in_batch=57, use_cache=False).loss.backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected, rtol=1e-3, atol=1e-6)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bloom", {}),
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}),  # it ignores position_ids
    ],
)
def test_the_probe_finds_a_model_whose_rows_would_leak_or_move(kind, settings):
    assert not passes_probe(trainer_of(kind, **settings))
