"""Plain TRL with DeepSpeed. Arguments: DeepSpeed's config, and those of SFTConfig as JSON."""

import json
import sys

import datasets
import deepspeed
from step_ends import StepEnds
from trl import SFTConfig, SFTTrainer

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
args = SFTConfig("out", use_cpu=True, bf16=False, deepspeed=sys.argv[1], **json.loads(sys.argv[2]))
rows = datasets.Dataset.from_json("rows.jsonl")
SFTTrainer("model", args, train_dataset=rows, callbacks=[StepEnds()]).train()
