"""A plain Trainer script, for transformers 4.46 and later and Python 3.9 and later. It never resumes by itself."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    DataCollatorForLanguageModeling,
    EarlyStoppingCallback,
    HfArgumentParser,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

EVAL_ROWS = 8


@dataclass
class ScriptArguments:
    model: str = field(metadata={"help": "The model's folder."})
    data: str = field(metadata={"help": "JSON lines with a prompt and a completion. The first 8 are the eval set."})
    lora: bool = field(default=False, metadata={"help": "Train a LoRA adapter."})
    step_seconds: float = field(default=0.0, metadata={"help": "How long to sleep in each step."})
    early_stopping: int = field(default=0, metadata={"help": "Stop after this many evaluations that are no better."})
    steps_log: str = field(default="", metadata={"help": "A file that gets the number of each finished step."})


class StepLog(TrainerCallback):
    def __init__(self, path, step_seconds):
        self.path = path
        self.step_seconds = step_seconds

    def on_step_begin(self, args, state, control, **kwargs):
        time.sleep(self.step_seconds)

    def on_step_end(self, args, state, control, **kwargs):
        if self.path and state.is_world_process_zero:
            with open(self.path, "a") as file:
                print(state.global_step, file=file)


def take_ranks_from_slurm():
    if "RANK" in os.environ or "SLURM_PROCID" not in os.environ:
        return
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["LOCAL_RANK"] = os.environ.get("SLURM_LOCALID", "0")
    os.environ["WORLD_SIZE"] = os.environ.get("SLURM_NTASKS", "1")


def read_examples(path, tokenizer):
    examples = []
    for line in Path(path).read_text().splitlines():
        row = json.loads(line)
        examples.append({"input_ids": tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token).input_ids})
    return examples


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    return get_peft_model(model, config)


def main():
    take_ranks_from_slurm()
    parser = HfArgumentParser((ScriptArguments, TrainingArguments))
    parser.set_defaults(report_to="none")
    script, args = parser.parse_args_into_dataclasses()
    print(f"rank {args.process_index} of {args.world_size}", flush=True)
    set_seed(args.seed)

    # AutoTokenizer of transformers 4 does not know the class that transformers 5 saves.
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=os.path.join(script.model, "tokenizer.json"), pad_token="<pad>", eos_token="<eos>"
    )
    model = AutoModelForCausalLM.from_pretrained(script.model)
    if script.lora:
        model = with_lora(model)
    examples = read_examples(script.data, tokenizer)
    callbacks = [StepLog(script.steps_log, script.step_seconds)]
    if script.early_stopping:
        callbacks.append(EarlyStoppingCallback(script.early_stopping))

    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=examples[EVAL_ROWS:],
        eval_dataset=examples[:EVAL_ROWS],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        callbacks=callbacks,
    )
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        Path(args.output_dir, "after-train.txt").write_text(f"{trainer.state.global_step}\n")


if __name__ == "__main__":
    main()
