# Trillium's GPU nodes, of the Digital Research Alliance of Canada. Written from this page, and not run there;
# `jobctl doctor` tries it.
#   https://docs.alliancecan.ca/wiki/Trillium_Quickstart
# Submit from the GPU login node, and name no partition. A job has one GPU or whole nodes, for 24 hours at most.
resources:
  gpu_type: h100
  gpus_per_node: 4
  cpus_per_gpu: 24
  # account: rrg-name  # else your group's allocation pays
gpu_request: gpus-per-node
gpu_type_in_request: false
gpu_types:
  h100: {like: h100}
modules: [StdEnv/2023, cuda/12.6, python/3.11.5]
memory_request: false  # memory comes with the GPUs
shortest_job: 15m
submit_from_job: false
poll_interval: 1m
offline: true
network_gbit: 800
local_dir: $SLURM_TMPDIR  # in memory, as the nodes have no disks
# The nodes can write only to scratch.
home: ${env:SCRATCH}/jobctl
env:
  HF_HUB_CACHE: ${env:SCRATCH}/huggingface/hub  # HF_HOME would hide your login
  HF_DATASETS_CACHE: ${env:SCRATCH}/huggingface/datasets
