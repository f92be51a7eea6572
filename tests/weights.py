"""Opening what a run left, with the libraries alone."""

import json
from pathlib import Path


def weights_in(folder):
    from safetensors.torch import load_file

    return load_file(next(Path(folder).glob("*model.safetensors")))


def largest_difference(first_folder, second_folder):
    first = weights_in(first_folder)
    second = weights_in(second_folder)
    assert first.keys() == second.keys()
    return max(float((first[name].float() - second[name].float()).abs().max()) for name in first)


def completion_loss(folder, data):
    """The mean loss over all completion tokens, one example at a time."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    total_loss = 0
    total_tokens = 0
    for line in Path(data).read_text().splitlines():
        row = json.loads(line)
        ids = torch.tensor([tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token).input_ids])
        prompt_length = len(tokenizer(row["prompt"]).input_ids)
        labels = ids.clone()
        labels[0, :prompt_length] = -100
        tokens = int((labels != -100).sum())
        with torch.no_grad():
            total_loss += tokens * float(model(ids, labels=labels).loss)
        total_tokens += tokens
    return total_loss / total_tokens
