# Perlmutter, at NERSC. Written from these pages, and not run there; `jobctl doctor` tries it.
#   https://docs.nersc.gov/jobs/policy/
#   https://docs.nersc.gov/systems/perlmutter/architecture
#   https://github.com/NERSC/sc25-dl-tutorial/blob/main/submit_pm.sh
resources:
  constraint: gpu  # as well as a number of GPUs
  qos: regular  # the default is debug
  gpu_type: a100
  gpus_per_node: 4
  cpus_per_gpu: 32
  srun: {gpu-bind: none}  # so that NCCL sees the node's other GPUs
  # account: m0000_g  # else your default project pays
gpu_request: gpus-per-node
gpu_type_in_request: false  # the constraint picks it
gpu_types:
  a100: {like: a100-40}  # for the 80 GB nodes, write like: a100-80 and constraint: gpu&hbm80g
whole_nodes: true  # charges are in node-hours
evaluation_resources: {qos: shared}  # which charges only for a part of a node
network_gbit: 800  # four Slingshot 11 cards, which NCCL uses only through NERSC's plugin: add its module
env:
  FI_MR_CACHE_MONITOR: userfaultfd
  HF_HUB_CACHE: ${env:SCRATCH}/huggingface/hub  # HF_HOME would hide your login
  HF_DATASETS_CACHE: ${env:SCRATCH}/huggingface/datasets
scratch: ${env:SCRATCH}/jobctl
