# Your own program on every rank, with save-and-continue. It needs no torch.
name: countdown
task: script
script: countdown.py
args: {steps: 200, step-seconds: 0.1}
resources: {nodes: 2, gpus_per_node: 1, time: 5m}
recovery: {hang_timeout: 1m}
