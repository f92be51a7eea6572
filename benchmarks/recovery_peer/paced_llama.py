"""The demo's Llama, made to wait in each step as a rank waits for its GPU. It logs every step that it begins."""

import json
import os
import time

import psutil
from transformers import LlamaConfig, LlamaForCausalLM


class PacedConfig(LlamaConfig):
    model_type = "paced_llama"


class PacedLlama(LlamaForCausalLM):
    config_class = PacedConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_pre_hook(_pace)


def _pace(_module, inputs):
    batch = hash(tuple(inputs[0].flatten().tolist()))
    event = {"at": time.time(), "pid": os.getpid(), "born_at": psutil.Process().create_time(), "batch": batch}
    with open(f"{os.environ['STEP_LOG']}-{os.environ['RANK']}", "a") as log:
        log.write(json.dumps(event) + "\n")
    time.sleep(float(os.environ["STEP_WAIT_S"]))
