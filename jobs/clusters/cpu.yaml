# Trains on the CPU, whatever GPUs there are: for the demo, and for the test cluster, whose GPUs are pretend.
device: cpu
env:
  GLOO_SOCKET_IFNAME: lo
