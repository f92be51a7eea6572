# Full fine-tuning of an 8B chat model on 2 × 8 A100-80GB. It has not been run at this size.
# The model is gated: accept its licence on the hub, and export HF_TOKEN.
name: llama-8b-ultrachat
task: sft
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  dtype: bfloat16
  attn_implementation: sdpa
data:
  train: {name: HuggingFaceH4/ultrachat_200k, split: train_sft}
  eval: {name: HuggingFaceH4/ultrachat_200k, split: test_sft, fraction: 0.05}
training:
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  num_train_epochs: 1
  max_length: 4096
  per_device_train_batch_size: 2
  per_device_eval_batch_size: 2
  global_batch_size: 128
  dataset_num_proc: 8
  save_steps: 200
  save_total_limit: 2  # about 130 GB each, with the optimizer
  load_best_model_at_end: true
deepspeed: zero3
resources:
  nodes: 2
  gpus_per_node: 8
  gpu_type: a100
  cpus_per_gpu: 8
  memory: 480G
  time: "12:00:00"
evaluation:
  slurm_eval: true
  metrics: [loss, perplexity]
  best: loss
  resources: {time: 45m, memory: 64G, cpus_per_gpu: 8}
recovery:
  save_every: 45m
