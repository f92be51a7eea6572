"""A plain Lightning script. It never resumes by itself."""

import argparse
import json
import time
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

EVAL_ROWS = 8


class LanguageModel(lightning.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.args = args
        self.model = AutoModelForCausalLM.from_pretrained(args.model).train()

    def training_step(self, batch, batch_index):
        time.sleep(self.args.step_seconds)
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_index):
        if self.args.steps_log and self.trainer.is_global_zero:
            with open(self.args.steps_log, "a") as file:
                print(self.global_step, file=file)

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["input_ids"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.args.learning_rate)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="the model's folder")
    parser.add_argument("--data", required=True, help="JSON lines with a prompt and a completion")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--max_steps", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=3e-3)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--devices", type=int, default=1, help="ranks on each node")
    parser.add_argument("--num_nodes", type=int, default=1)
    parser.add_argument("--step_seconds", type=float, default=0.0, help="how long to sleep in each step")
    parser.add_argument("--steps_log", help="a file that gets the number of each finished step")
    return parser.parse_args()


def main():
    args = parse_arguments()
    lightning.seed_everything(42)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = [json.loads(line) for line in Path(args.data).read_text().splitlines()]
    examples = [tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token) for row in rows]
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    train_batches = DataLoader(examples[EVAL_ROWS:], args.batch_size, shuffle=True, collate_fn=collate)
    eval_batches = DataLoader(examples[:EVAL_ROWS], args.batch_size, collate_fn=collate)

    module = LanguageModel(args)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=args.devices,
        num_nodes=args.num_nodes,
        max_steps=args.max_steps,
        default_root_dir=args.output_dir,
        logger=lightning.pytorch.loggers.CSVLogger(args.output_dir),
        log_every_n_steps=1,
    )
    print(f"rank {trainer.global_rank} of {trainer.world_size}", flush=True)
    trainer.fit(module, train_batches, eval_batches)
    if trainer.is_global_zero:
        module.model.save_pretrained(args.output_dir)
        tokenizer.save_pretrained(args.output_dir)
        Path(args.output_dir, "after-train.txt").write_text(f"{trainer.global_step}\n")


if __name__ == "__main__":
    main()
