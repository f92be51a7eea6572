"""Plain TRL with DeepSpeed, which resumes from its last whole periodic save."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

for ours, slurms in {"RANK": "PROCID", "LOCAL_RANK": "LOCALID", "WORLD_SIZE": "NTASKS"}.items():
    os.environ[ours] = os.environ[f"SLURM_{slurms}"]

import datasets  # noqa: E402
import deepspeed  # noqa: E402
from trl import SFTConfig, SFTTrainer  # noqa: E402

model = sys.argv[1]
data = sys.argv[2]
config = sys.argv[3]
arguments = json.loads(sys.argv[4])
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo", auto_mpi_discovery=False, timeout=timedelta(seconds=arguments["ddp_timeout"]))
args = SFTConfig("out", use_cpu=True, bf16=False, deepspeed=config, trust_remote_code=True, **arguments)
trainer = SFTTrainer(model, args, train_dataset=datasets.Dataset.from_json(data))

# trainer_state.json is written last, so it marks a whole checkpoint.
whole = [path.parent for path in Path("out").glob("checkpoint-*/trainer_state.json")]
last = max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
trainer.train(resume_from_checkpoint=last and str(last))
Path("out/done").touch()
