"""A Hydra script. It prints its config as one line of JSON and, given `model.path` and `data.path`, trains."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf


@dataclass
class Source:
    path: str = ""


@dataclass
class Optimizer:
    lr: float = 3e-3
    weight_decay: float = 0.0
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])


@dataclass
class Training:
    max_steps: int = 8
    batch_size: int = 4
    step_seconds: float = 0.0
    steps_log: str = ""
    output_dir: str = ""  # by default, the folder that Hydra makes at each start


@dataclass
class Config:
    seed: int = 42
    note: str = ""
    verbose: bool = True
    model: Source = field(default_factory=Source)
    data: Source = field(default_factory=Source)
    optimizer: Optimizer = field(default_factory=Optimizer)
    trainer: Training = field(default_factory=Training)


ConfigStore.instance().store(name="config", node=Config)


def train(config):
    # These take seconds, and printing the config needs none of them.
    import transformers
    from train import StepLog, read_examples, take_ranks_from_slurm

    take_ranks_from_slurm()
    transformers.set_seed(config.seed)
    args = transformers.TrainingArguments(
        output_dir=config.trainer.output_dir or HydraConfig.get().runtime.output_dir,
        max_steps=config.trainer.max_steps,
        per_device_train_batch_size=config.trainer.batch_size,
        learning_rate=config.optimizer.lr,
        weight_decay=config.optimizer.weight_decay,
        adam_beta1=config.optimizer.betas[0],
        adam_beta2=config.optimizer.betas[1],
        seed=config.seed,
        disable_tqdm=not config.verbose,
        logging_steps=1,
        use_cpu=True,
        report_to="none",
    )
    print(f"rank {args.process_index} of {args.world_size}", flush=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(config.model.path),
        args=args,
        train_dataset=read_examples(config.data.path, tokenizer),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[StepLog(config.trainer.steps_log, config.trainer.step_seconds)],
    )
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        Path(args.output_dir, "after-train.txt").write_text(f"{trainer.state.global_step}\n")


@hydra.main(version_base=None, config_name="config")
def main(config):
    print(json.dumps(OmegaConf.to_container(config, resolve=True)), flush=True)
    if config.model.path:
        train(config)


if __name__ == "__main__":
    main()
