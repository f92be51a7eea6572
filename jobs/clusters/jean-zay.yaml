# Jean Zay, at IDRIS. Written from these pages, and not run there; `jobctl doctor` tries it.
#   http://www.idris.fr/en/docs/jean-zay/slurm/slurm_partitions_gpu
#   http://www.idris.fr/jean-zay/gpu/jean-zay-gpu-exec_alloc-mem.html
# The accounts, QOS, modules and cores of the A100 and H100 nodes are those in users' published scripts.
# resources.gpu_type picks one of the three.
resources:
  gpu_type: v100
  sbatch: {hint: nomultithread}
gpu_type_in_request: false  # the constraint picks it
gpu_types:
  v100:
    like: v100-32
    resources:
      account: ${env:IDRPROJ}@v100
      constraint: v100-32g
      qos: qos_gpu-t3
      gpus_per_node: 4
      cpus_per_gpu: 10
  a100:
    like: a100-80
    modules: [arch/a100]
    resources:
      account: ${env:IDRPROJ}@a100
      constraint: a100
      qos: qos_gpu_a100-t3
      gpus_per_node: 8
      cpus_per_gpu: 8
  h100:
    like: h100
    modules: [arch/h100]
    resources:
      account: ${env:IDRPROJ}@h100
      constraint: h100
      qos: qos_gpu_h100-t3
      gpus_per_node: 4
      cpus_per_gpu: 24
memory_request: false  # memory comes with the cores
offline: true
env:
  HF_HUB_CACHE: ${env:WORK}/huggingface/hub  # HF_HOME would hide your login
  HF_DATASETS_CACHE: ${env:WORK}/huggingface/datasets
home: ${env:WORK}/jobctl  # the record outlives the checkpoints, as scratch is purged after 30 days
scratch: ${env:SCRATCH}/jobctl
