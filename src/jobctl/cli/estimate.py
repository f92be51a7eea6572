from typing import Any

import click

import jobctl
from jobctl.cli import estimates, options, output
from jobctl.core.errors import refuse

_SCALES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


@click.command("estimate")
@click.argument("model")
@click.option("--task", help="sft, pretrain, dpo, seq2seq or classification; by the model if left out.")
@click.option("--gpu", metavar="TYPE", help="Such as a100-40, v100-32, h100, or a type of the profile; else a100-80.")
@click.option("--gpus", metavar="N,N…", help="The numbers of GPUs to compare.")
@click.option("--gpus-per-node", type=int, help="The profile's, or 8.")
@click.option("--length", type=int, help="Tokens in a row: 2048, or 512 for an encoder-decoder model.")
@click.option("--target-length", type=int, help="Tokens in an encoder-decoder model's target: 128.")
@click.option("--tokens", metavar="N", help="The size of the data, such as 2B; 100M if left out.")
@click.option("--rows", type=int, help="The size of the data in rows, in place of --tokens.")
@click.option("--epochs", type=float, default=1)
@click.option("--batch-size", type=int, help="For each GPU; else the largest that fits.")
@click.option("--global-batch-size", type=int, default=128, show_default=True)
@click.option("--deepspeed", metavar="PRESET", help="A preset or none; else the cheapest that fits.")
@click.option("--checkpointing/--no-checkpointing", default=None, help="Gradient checkpointing; else only if needed.")
@click.option("--lora", type=int, metavar="RANK", help="Train an adapter on all linear layers.")
@click.option("--lora-dropout", type=float, default=0, metavar="SHARE", help="With --lora; none if left out.")
@click.option("--quantization", metavar="4bit|8bit", help="With --lora, for QLoRA.")
@click.option("--attention", metavar="sdpa|flash|eager", help="The kernel; sdpa where the model has it.")
@click.option("--logits", metavar="tiled|whole", help="tiled, as TRL computes them; whole for most other trainers.")
@click.option("--revision", help="Of a model on the hub.")
@options.cluster
@options.as_json
def command(model: str, gpus: str | None, tokens: str | None, as_json: bool, **choices: Any) -> None:
    """Compare numbers of GPUs for a MODEL: a name on the hub, a folder or a config.json."""
    estimate = jobctl.estimate_model(model, gpus=_parse_gpu_counts(gpus), tokens=_parse_tokens(tokens), **choices)
    if as_json:
        output.print_json(estimate)
    else:
        output.echo("\n".join(estimates.table(estimate)))
        output.print_notes(estimate["warnings"])


def _parse_gpu_counts(text: str | None) -> list[int]:
    if not text:
        return []
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise refuse(f"--gpus cannot be {text!r}", "write it like 8, or 4,8,16") from None


def _parse_tokens(text: str | None) -> float | None:
    if text is None:
        return None
    scale = _SCALES.get(text[-1:].lower())
    try:
        if scale:
            return float(text[:-1]) * scale
        return float(text)
    except ValueError:
        raise refuse(f"--tokens cannot be {text!r}", "write it like 500M, 2B or 2e9") from None
