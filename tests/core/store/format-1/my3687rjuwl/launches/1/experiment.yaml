name: exp
task: sft
model:
  name: /models/tiny
  trust_remote_code: false
data:
  train: /project/data/train.jsonl
  eval: /project/data/valid.jsonl
training:
  learning_rate: 0.003
  max_steps: 12
  save_steps: 6
  per_device_train_batch_size: 4
  global_batch_size: 8
  gradient_accumulation_steps: 1
deepspeed: zero3
resources:
  nodes: 2
  gpus_per_node: 1
  gpu_type: a100
  time: 00:20:00
evaluation:
  slurm_eval: true
  metrics:
  - loss
  - perplexity
  best: loss
  resources:
    nodes: 1
    gpus_per_node: 1
    gpu_type: a100
    time: 00:20:00
recovery:
  hang_timeout: 15m
  save_every: 30m
  chain: 4
code:
  max_size_mb: 100
cluster: /checkout/jobs/clusters/cpu.yaml
backend: sbatch
