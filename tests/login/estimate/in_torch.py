"""What transformers, PEFT and torch really build and keep, for the tests and for benchmarks/estimates.py."""

import copy
import functools
import json
import weakref
from unittest import mock

import peft
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from jobctl.login.estimate import activations, adapters, memory, traced
from jobctl.login.estimate.training import Batch, Training
from jobctl.ranks.worker import tracer

_SIZES = {
    ("hidden_size", "n_embd", "d_model", "dim", "word_embed_proj_dim"): 128,
    ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", "hidden_dim"): 384,
    ("encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"): 384,
    ("moe_intermediate_size",): 96,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers", "encoder_layers"): 4,
    ("decoder_layers", "num_attention_heads", "n_head", "n_heads", "num_heads", "num_kv_heads"): 4,
    ("encoder_attention_heads", "decoder_attention_heads", "num_experts", "num_local_experts"): 4,
    ("num_key_value_heads", "num_experts_per_tok"): 2,
    ("head_dim", "d_kv"): 32,
    ("vocab_size",): 512,
}


def usual_config(name, **changes):
    """With transformers' defaults, which are those of a real model of the family."""
    return transformers.AutoConfig.for_model(name, **changes).to_dict() | changes


def small_config(name, **changes):
    """Without dropout, whose masks a CPU keeps in another form than a GPU."""
    usual = usual_config(name)
    small = {}
    for keys, size in _SIZES.items():
        small |= {key: size for key in keys if key in usual}
    small |= {key: 0.0 for key in usual if "drop" in key}
    small |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    if name == "falcon":
        del small["num_key_value_heads"]
    return usual_config(name, **small | changes)


def is_classifier(config):
    return "bert" in config["model_type"] and "decoder" not in config["model_type"] and not config.get("is_decoder")


def ours(config, half=True):
    return traced.model_of(config, _trace_here, labels=2 if is_classifier(config) else None, half=half)


def _trace_here(request):
    return _answer(json.dumps(request._asdict()))


@functools.cache
def _answer(question):
    return json.loads(json.dumps(tracer.answer(json.loads(question))))


def forget_traces():
    _answer.cache_clear()


def runs_for_real(config):
    """Whether transformers itself can train the model on text."""
    ids = torch.ones(1, 64, dtype=torch.long)
    try:
        build(config).train()(input_ids=ids, labels=ids, use_cache=False)
    except Exception:  # the model's own code may raise anything
        return False
    return True


def build(config, lora=None, **options):
    auto_config = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    if is_classifier(config):
        model_class = transformers.AutoModelForSequenceClassification
        peft_task = "SEQ_CLS"
    elif auto_config.is_encoder_decoder:
        model_class = transformers.AutoModelForSeq2SeqLM
        peft_task = "SEQ_2_SEQ_LM"
    else:
        model_class = tracer.auto_class(auto_config, "causal")
        peft_task = "CAUSAL_LM"
    model = model_class.from_config(auto_config, **options)
    if not lora:
        return model
    return peft.get_peft_model(model, peft.LoraConfig(task_type=peft_task, **lora))


def count_parameters(config, lora=None):
    """The number of parameters that are trained."""
    with torch.device("meta"):
        return sum(weight.numel() for weight in build(config, lora).parameters() if weight.requires_grad)


class Case:
    """A small model and a padded batch. `precision` is float32, bfloat16, or mixed."""

    def __init__(self, config, precision="bfloat16", lora=None, attention=None, checkpointing=False, rows=2, length=96):
        shape = ours(config, half=precision != "float32")
        self.training = Training(
            shape,
            batch_size=rows,
            half=precision != "float32",
            loaded_bytes=2 if precision == "bfloat16" else 4,
            adapter=lora and adapters.from_lora(shape, lora),
            checkpointing=checkpointing,
            attention=attention,
            whole_logits=True,
        )
        self.batch = Batch(length // 2, length) if shape.has_encoder else Batch(length)
        torch.manual_seed(0)
        self.model = build(
            config,
            lora,
            dtype=torch.bfloat16 if precision == "bfloat16" else torch.float32,
            attn_implementation="eager" if self.training.holds_scores else None,
        ).train()
        if checkpointing:
            self.model.gradient_checkpointing_enable()
        ids = torch.randint(1, min(shape.vocabulary, 256), (rows, length))
        mask = torch.ones(rows, length, dtype=torch.long)
        mask[0, -3:] = 0
        labels = ids[:, 0] % 2 if shape.labels else ids[:, : int(self.batch.length)].contiguous()
        self.inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        if not shape.labels:
            self.inputs["use_cache"] = False

    def loss(self):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.training.half):
            return self.model(**self.inputs).loss

    def kept_bytes(self):
        """(ours, torch's): what the forward pass saves for the backward pass, weights apart."""
        weights = {weight.untyped_storage().data_ptr() for weight in (*self.model.parameters(), *self.model.buffers())}
        saved = {}

        def pack(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                saved[StorageWeakRef(storage)] = storage.nbytes()  # its size is enough, and it may be freed

        with (
            _softmax_as_on_gpus(),
            _QuickProducts(),
            torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        ):
            self.loss()
        estimated = activations.for_batch(self.training, self.batch)
        log_softmax_bytes = estimated.logits_bytes / 3
        expected = estimated.kept_bytes + log_softmax_bytes + activations.cast_bytes(self.training)
        return expected, sum(saved.values())

    def peak_bytes(self, accumulation=2):
        """(ours, torch's): the most in live tensors, over two steps of AdamW."""
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        with _softmax_as_on_gpus(), _QuickProducts(), _LiveTensors(self.model.parameters()) as live:
            optimizer = torch.optim.AdamW(trained, fused=True)
            for _ in range(2):
                for _ in range(accumulation):
                    self.loss().backward()
                optimizer.step()
                optimizer.zero_grad()
        estimated = memory.on_gpu(self.training._replace(accumulation=accumulation), self.batch)
        return estimated.tensors_gib * 2**30, live.peak


def _softmax_as_on_gpus():
    """CUDA's autocast computes it in float32, and the CPU's does not."""
    return mock.patch("torch.nn.functional.softmax", lambda values, dim, **_: values.softmax(dim, dtype=torch.float32))


class _QuickProducts(TorchDispatchMode):
    """Most CPUs multiply bfloat16 a hundred times slower. The result's type and size stay the same."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm"):
            wide = [arg.float() if getattr(arg, "dtype", None) == torch.bfloat16 else arg for arg in args]
            return function(*wide, **(kwargs or {})).to(args[0].dtype)
        return function(*args, **(kwargs or {}))


class _LiveTensors(TorchDispatchMode):
    def __init__(self, existing):
        super().__init__()
        self.sizes = {}
        self.now = 0
        self.peak = 0
        for tensor in existing:
            self._add(tensor)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self._add(tensor)
        return result

    def _add(self, tensor):
        storage = tensor.untyped_storage()
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._drop, id(storage))

    def _drop(self, key):
        self.now -= self.sizes.pop(key)
