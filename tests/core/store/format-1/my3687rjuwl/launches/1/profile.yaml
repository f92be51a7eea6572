gpu_request: gres
env:
  GLOO_SOCKET_IFNAME: lo
device: cpu
requeue: true
submit_from_job: true
