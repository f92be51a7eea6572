# Two ranks, ZeRO-2 and three evaluations. `make demo` makes the model and runs this on your own machine.
name: demo
task: sft
model:
  name: ./tiny-model
data:
  train: data/train.jsonl
  eval: data/valid.jsonl
training:
  learning_rate: 3e-3
  max_steps: 90
  save_steps: 30
  per_device_train_batch_size: 4
  global_batch_size: 16
deepspeed: zero2
resources: {nodes: 1, gpus_per_node: 2, time: 10m}
evaluation:
  slurm_eval: true
  metrics: [loss, perplexity]
  resources: {time: 5m}
