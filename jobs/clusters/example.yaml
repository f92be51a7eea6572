# Copy this to ~/.config/jobctl/clusters/NAME.yaml, and put in your site's names.
resources:
  partition: gpu
  account: my-project
  gpus_per_node: 8
  cpus_per_gpu: 8
gpu_request: gres
gpu_types:
  h100:
    resources: {partition: gpu-h100}
setup:
  - module load cuda/12.4
env:
  NCCL_SOCKET_IFNAME: ib0
scratch: ${env:SCRATCH,~/scratch}/jobctl
