"""A model's shape, work and saved tensors, found by running it on tensors that have a size and no values.

The login node sends this file's text to the job's Python, so it imports nothing of jobctl.
login/estimate/traced.py reads the answer.
"""

import contextlib
import itertools
import json
import math
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import conversion_mapping
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

Json = dict[str, Any]
aten = torch.ops.aten

_ROWS = 2
_LENGTHS = (256, 512)  # whole chunks, for the layers that pad a row to chunks
_SHORT_LENGTHS = (32, 64)  # for a model that takes its tokens one by one, which is slow
_TUNINGS = ("frozen", "trained")
_MOST_REAL_MB = 500  # a model's code may make tensors that are not fake, and a login node is shared
_OUTSIDE = -1  # in place of a kind of layer
# With these a config could have code fetched, or a quantizer loaded.
_IGNORED_KEYS = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation")


class _Precision(NamedTuple):
    name: str
    weight_type: torch.dtype
    autocasts: bool


_HALF_PRECISIONS = (
    _Precision("autocast", torch.bfloat16, autocasts=True),
    _Precision("mixed", torch.float32, autocasts=True),
    _Precision("bfloat16", torch.bfloat16, autocasts=False),  # as under DeepSpeed
)
_FULL_PRECISIONS = (_Precision("float32", torch.float32, autocasts=False),)


def answer(request: Json) -> Json:
    """The trace, or why there is none."""
    try:
        return trace(**request)
    except Exception as error:  # a model's own code may raise anything
        message = textwrap.shorten(f"{type(error).__name__}: {error}", 200, placeholder="…")
        return {"failure": message, "may_pass": isinstance(error, ImportError | OSError | MemoryError)}


def trace(config: Json, kind: str, labels: int | None, eager: bool, half: bool) -> Json:
    """`kind` is causal, images, seq2seq or classifier."""
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return {"failure": f"transformers {transformers.__version__} does not have it"}
    precisions = _HALF_PRECISIONS if half else _FULL_PRECISIONS
    model = _on_meta(config, kind, labels, eager)
    try:
        return _Tracer(model, skips_twins=True).trace(precisions)
    except Exception:  # a layer that was skipped may have had something to pass on
        return _Tracer(_on_meta(config, kind, labels, eager), skips_twins=False).trace(precisions)


def auto_class(config: Any, kind: str) -> Any:
    if kind == "classifier":
        return transformers.AutoModelForSequenceClassification
    if kind == "seq2seq":
        return transformers.AutoModelForSeq2SeqLM
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if takes_images and (kind == "images" or not is_causal):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _on_meta(stored: Json, kind: str, labels: int | None, eager: bool) -> Any:
    with tempfile.TemporaryDirectory() as folder:  # from a file, as in the job
        Path(folder, "config.json").write_text(json.dumps(_without_ignored_keys(stored)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if labels:
        config.num_labels = labels
        config.get_text_config().pad_token_id = 0
    options = {"attn_implementation": "eager"} if eager else {}
    with torch.device("meta"):
        model = auto_class(config, kind).from_config(config, dtype=torch.bfloat16, trust_remote_code=False, **options)
    return model.train()


def _without_ignored_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_ignored_keys(part) for key, part in value.items() if key not in _IGNORED_KEYS}


class _Tracer:
    """Layers of one kind are twins. Only the first of them runs, so that depth costs no time."""

    def __init__(self, model: Any, *, skips_twins: bool) -> None:
        self.model = model
        self.skips_twins = skips_twins
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.loaded_types = {name: tensor.dtype for name, tensor in _all_tensors(model)}
        self.kinds: dict[str, list[tuple[str, Any]]] = {}
        for path, layer in _layers(model):
            self.kinds.setdefault(_signature(layer), []).append((path, layer))
        self.current = _Pass()

    def trace(self, precisions: tuple[_Precision, ...]) -> Json:
        shape = self._shape()
        self._watch()
        loops_over_tokens = self._loops_over_tokens(precisions[0])
        lengths = self._lengths(loops_over_tokens)
        passes = {}
        for precision in precisions:
            self._make_fake(precision.weight_type)
            for tuning in _TUNINGS:
                passes[f"{precision.name} {tuning}"] = [self._run(precision, tuning, length) for length in lengths]
        usual = next(
            iter(passes.values())
        )  # with frozen weights, so it keeps only the inputs that LoRA gets for nothing
        last = usual[-1]
        peft_has_experts = _peft_takes_experts_as_modules(self.model)

        def measured(kind: int) -> Json:
            def per_row(counter: str, runs: list[_Pass]) -> list[float]:
                return [getattr(run, counter)[kind] / max(1, run.calls[kind]) / _ROWS for run in runs]

            return {
                "kept_bytes": {name: per_row("kept_bytes", runs) for name, runs in passes.items()},
                "widest_bytes": {name: [run.widest[kind] / _ROWS for run in runs] for name, runs in passes.items()},
                "input_bytes": {name: [run.input_bytes[kind] / _ROWS for run in runs] for name, runs in passes.items()},
                "flops": per_row("flops", usual),
                "runs": last.calls[kind],
            }

        stacks = []
        for kind, twins in enumerate(self.kinds.values()):
            path, layer = twins[0]
            stacks.append(
                measured(kind)
                | {
                    "path": path,
                    "depth": len(twins),
                    "parameters": _count(layer),
                    "linears": list(_linears(layer, last, peft_has_experts)),
                }
            )
        is_recurrent = loops_over_tokens or _has_recurrent_layers(self.model)
        return shape | {
            "lengths": lengths,
            "stacks": stacks,
            "outside": measured(_OUTSIDE),
            "is_recurrent": is_recurrent,
            "attention_only": self.model._supports_attention_backend and not is_recurrent,
        }

    def _shape(self) -> Json:
        model = self.model
        config = model.config.get_text_config()
        embedding = model.get_input_embeddings().weight
        head = model.get_output_embeddings()
        head_parameters = 0
        if head is not None and getattr(head, "weight", None) is not embedding:
            head_parameters = _count(head)
        return {
            "parameters": _count(model),
            "vocabulary": embedding.shape[0],
            "hidden": getattr(config, "hidden_size", None) or embedding.shape[-1],
            "embedding": embedding.numel(),
            "head": head_parameters,
            "largest_module": max(_count(module, recurse=False) for module in model.modules()),
            "key_width": _key_width(config, embedding.shape[-1]),
            "eager": config._attn_implementation == "eager",
        }

    def _loops_over_tokens(self, precision: _Precision) -> bool:
        if self.model._supports_attention_backend and not _has_recurrent_layers(self.model):
            return False
        self._make_fake(precision.weight_type)
        short, long = (self._run(precision, "frozen", length).operations for length in _SHORT_LENGTHS)
        return long - short >= 2 * (_SHORT_LENGTHS[1] - _SHORT_LENGTHS[0])

    def _lengths(self, loops_over_tokens: bool) -> list[int]:
        if loops_over_tokens:
            return list(_SHORT_LENGTHS)
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if isinstance(positions, int) and 16 <= positions <= _LENGTHS[-1]:
            return [positions // 4, positions // 2]
        return list(_LENGTHS)

    def _make_fake(self, weight_type: torch.dtype) -> None:
        """Whole numbers stay real, so that what a model works out from positions and masks can be read."""
        replacements: dict[int, Any] = {}
        originals = list(_all_tensors(self.model))
        for name, tensor in originals:
            if id(tensor) not in replacements:
                dtype = self.loaded_types[name]
                if dtype == torch.bfloat16:
                    dtype = weight_type
                replacements[id(tensor)] = self._stand_in(tensor, dtype)
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, replacements[id(tensor)])

    def _stand_in(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if not dtype.is_floating_point and not is_parameter:
            return torch.zeros((), dtype=dtype).expand(tensor.shape)
        with self.fake_mode:
            fake = torch.empty(tensor.shape, dtype=dtype)
            if is_parameter:
                return torch.nn.Parameter(fake, requires_grad=False)
        return fake

    def _watch(self) -> None:
        for kind, twins in enumerate(self.kinds.values()):
            for _, layer in twins:
                layer.forward = self._counted(kind, layer.forward)
            for module in twins[0][1].modules():
                if isinstance(module, torch.nn.Linear | Conv1D):
                    module.register_forward_pre_hook(lambda linear, inputs: self.current.note_input(linear, inputs))
        head = self.model.get_output_embeddings()
        if head is not None:
            head.register_forward_pre_hook(_stop_at_head)
        # As PEFT does, for gradients to pass through frozen layers.
        self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: _needing_gradient(output))

    def _counted(self, kind: int, forward: Any) -> Any:
        def counted_forward(*args: Any, **kwargs: Any) -> Any:
            run = self.current
            run.calls[kind] += 1
            twin = (kind, torch.is_grad_enabled())  # a model that loops may learn from its last rounds alone
            if self.skips_twins and twin in run.first_calls:
                return run.repeat(kind, run.first_calls[twin])
            kept_before = run.kept_bytes[kind]
            flops_before = run.flops[kind]
            with run.inside(kind, _tensors_in((args, kwargs))):
                output = forward(*args, **kwargs)
            run.first_calls[twin] = _Call(output, run.kept_bytes[kind] - kept_before, run.flops[kind] - flops_before)
            return output

        return counted_forward

    def _run(self, precision: _Precision, tuning: str, length: int) -> "_Pass":
        for weight in self.model.parameters():
            weight.requires_grad_(tuning == "trained" and weight.is_floating_point())
        run = _Pass([tensor for _, tensor in _all_tensors(self.model)])
        self.current = run
        ids = torch.full((_ROWS, length), 3)
        mask = torch.ones_like(ids)
        mask[0, -1] = 0  # padding makes transformers build a mask
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
        if self.model.can_generate():
            inputs["use_cache"] = False
        with (
            contextlib.suppress(_ReachedHead),
            torch.autocast("cpu", torch.bfloat16, enabled=precision.autocasts),
            torch.autograd.graph.saved_tensors_hooks(run.keep, lambda tensor: tensor),
            _AsOnGpus(run),
            run,
        ):
            self.model(**inputs)
        run.release_tensors()
        return run


class _ReachedHead(Exception):
    """How the logits are computed is up to the trainer, so the trace ends before them."""


def _stop_at_head(*_: Any) -> None:
    raise _ReachedHead


def _needing_gradient(output: Any) -> Any:
    if isinstance(output, torch.Tensor) and not output.requires_grad:
        return output.requires_grad_().clone()  # a leaf could not be changed in place
    return output


class _Call(NamedTuple):
    output: Any
    kept_bytes: int
    flops: int


class _Pass(TorchDispatchMode):
    """One forward pass, and its totals by the kind of layer."""

    def __init__(self, weights: list[torch.Tensor] | None = None) -> None:
        super().__init__()
        self.calls: Counter[int] = Counter()
        self.kept_bytes: Counter[int] = Counter()
        self.widest: Counter[int] = Counter()
        self.input_bytes: Counter[int] = Counter()
        self.flops: Counter[int] = Counter()
        self.first_calls: dict[tuple[int, bool], _Call] = {}
        self.inputs: dict[Any, int] = {}  # the storage that each linear reads
        self.kept: set[int] = set()
        self.experts_chosen = 1
        self.operations = 0
        self._kind = _OUTSIDE
        self._shared: set[int] = set()
        self._storages: dict[int, Any] = {}  # held, so that no other gets the same address
        self._real_bytes = 0
        self._of_weights = {self._key(weight) for weight in weights or []}

    @contextlib.contextmanager
    def inside(self, kind: int, arguments: list[torch.Tensor]) -> Iterator[None]:
        """All layers get the same mask and rotary angles. Only the first argument is a layer's own."""
        keys = [self._key(tensor) for tensor in arguments]
        self.input_bytes[kind] = sum(tensor.numel() * tensor.element_size() for tensor in arguments[:1])
        self._kind = kind
        self._shared = set(keys[1:]) - set(keys[:1])
        yield
        self._kind = _OUTSIDE

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        key = self._key(tensor)
        if key in self.kept or key in self._of_weights:
            return tensor
        self.kept.add(key)
        kind = _OUTSIDE if key in self._shared else self._kind
        size_bytes = tensor.untyped_storage().nbytes()
        self.kept_bytes[kind] += size_bytes
        self.widest[kind] = max(self.widest[kind], size_bytes)
        return tensor

    def note_input(self, linear: Any, inputs: tuple[Any, ...]) -> None:
        if inputs:
            self.inputs[linear] = self._key(inputs[0])

    def add_flops(self, flops: int) -> None:
        self.flops[self._kind] += flops

    def repeat(self, kind: int, call: _Call) -> Any:
        """Counts a twin's call once more, and returns new tensors like its output."""
        self.kept_bytes[kind] += call.kept_bytes
        self.flops[kind] += call.flops
        return pytree.tree_map_only(FakeTensor, torch.clone, call.output)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        inputs = _tensors_in(args)
        is_fake = any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if is_fake and function is aten._local_scalar_dense.default:  # such as a check for overflow
            return torch.zeros((), dtype=args[0].dtype).item()
        result = function(*args, **(kwargs or {}))
        self.add_flops(_flops(function.overloadpacket, inputs, result))
        if inputs and all(self._key(tensor) in self._of_weights for tensor in inputs):  # such as autocast's copies
            self._of_weights.update(self._key(tensor) for tensor in _tensors_in(result))
        if is_fake and function is aten.topk.default:
            values, chosen = result
            dimension = args[2] if len(args) > 2 else -1
            self.experts_chosen = chosen.shape[dimension]
            return values, _dealt_evenly(chosen.shape, args[0].shape[dimension])
        return result

    def _key(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        key = int(storage._cdata)
        if key not in self._storages and not isinstance(tensor, FakeTensor):
            self._real_bytes += storage.nbytes()
            if self._real_bytes > _MOST_REAL_MB * 1e6:
                raise RuntimeError(f"its code makes more than {_MOST_REAL_MB} MB of real tensors")
        self._storages[key] = storage
        return key

    def release_tensors(self) -> None:
        self._storages.clear()
        self.first_calls.clear()


def _dealt_evenly(shape: torch.Size, choices: int) -> torch.Tensor:
    """Real choices for a router, since a loop over experts must know the tokens of each."""
    return (torch.arange(math.prod(shape)) % choices).view(shape)


def _flops(operation: Any, inputs: list[torch.Tensor], result: Any) -> int:
    if operation in (aten.mm, aten.bmm, aten._grouped_mm):
        return int(2 * result.numel() * inputs[0].shape[-1])
    if operation in (aten.addmm, aten.baddbmm):
        return int(2 * result.numel() * inputs[1].shape[-1])
    if operation is aten.convolution:
        return int(2 * result.numel() * math.prod(inputs[1].shape[1:]))
    return 0


class _AsOnGpus(TorchFunctionMode):
    """Stands in for the functions that keep other tensors on a GPU than on a CPU."""

    def __init__(self, run: _Pass) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if function is functional.dropout and kwargs["training"] and kwargs["p"] > 0:  # its mask is of bytes
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if function is functional.softmax and torch.is_autocast_enabled("cpu"):
            kwargs = kwargs | {"dtype": torch.float32}
        if function is getattr(functional, "grouped_mm", None) or function is getattr(torch, "_grouped_mm", None):
            return self._grouped_product(*args)
        return function(*args, **kwargs)

    def _attention(self, query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
        if torch.is_autocast_enabled("cpu"):
            query, key, value = (tensor.bfloat16() for tensor in (query, key, value))
        if attn_mask is not None:
            attn_mask = attn_mask.to(query.dtype)
        pairs = math.prod(query.shape[:-1]) * key.shape[-2] // 2  # the masked half is skipped
        self.run.add_flops(2 * pairs * (query.shape[-1] + value.shape[-1]))
        return _FusedAttention.apply(query, key, value, attn_mask)

    def _grouped_product(self, rows: Any, experts: Any, *_: Any) -> Any:
        """One expert for all rows keeps and computes as much, and its fake form takes float32 too."""
        with torch.autocast("cpu", enabled=False):
            return rows @ experts[0]


class _FusedAttention(torch.autograd.Function):
    """Keeps no scores. A CPU's kernel does under dropout, or if keys and values differ in width."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        rows, heads, length, _ = query.shape
        attended = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        log_sums = query.new_empty(rows, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, mask, attended, log_sums)
        return attended


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _all_tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))


def _count(module: Any, *, recurse: bool = True) -> int:
    return sum(weight.numel() for weight in module.parameters(recurse=recurse))


def _layers(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The blocks that are repeated, with their paths."""
    for name, child in module.named_children():
        holds_layers = any(isinstance(part, GradientCheckpointingLayer) for part in child.modules())
        has_matrix = any(weight.dim() > 1 for weight in child.parameters())
        is_listed = isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList)
        if isinstance(child, GradientCheckpointingLayer) or (is_listed and has_matrix and not holds_layers):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _signature(layer: Any) -> str:
    """What twins have in common. Numbers are left out, since one of them is the layer's own index."""
    parts: list[Any] = [[(name, weight.shape) for name, weight in layer.named_parameters()]]
    for module in layer.modules():
        settings = {name: value for name, value in vars(module).items() if isinstance(value, bool | str | None)}
        parts.append((type(module).__name__, settings))
    return repr(parts)


def _linears(layer: Any, run: _Pass, peft_has_experts: bool) -> Iterator[Json]:
    """The matrices that LoRA or quantization can change."""
    for name, module in layer.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            outputs, inputs = module.weight.shape[-2:]
            if isinstance(module, Conv1D):
                inputs, outputs = outputs, inputs
            reads = run.inputs.get(module, name)
            if reads in run.kept:
                reads = "kept"
            yield {"name": name, "inputs": inputs, "outputs": outputs, "reads": str(reads)}
        elif "expert" in (name + type(module).__name__).lower():
            for matrices in _experts(name, module):
                yield matrices | {"chosen": run.experts_chosen, "is_module": peft_has_experts}


def _experts(path: str, module: Any) -> Iterator[Json]:
    for name, weight in module.named_parameters(prefix=path, recurse=False):
        if weight.dim() != 3:
            continue
        experts, outputs, inputs = weight.shape
        if getattr(module, "is_transposed", False):
            inputs, outputs = outputs, inputs
        yield {"name": name, "inputs": inputs, "outputs": outputs, "reads": name, "experts": experts}


def _peft_takes_experts_as_modules(model: Any) -> bool:
    """PEFT does so where transformers fuses the experts of older checkpoints, and reads this table for it."""
    patterns = getattr(conversion_mapping, "_MODEL_TO_CONVERSION_PATTERN", {})
    name = model.config.model_type
    return patterns.get(name, name) in ("mixtral", "qwen2_moe")


def _key_width(config: Any, hidden: int) -> int:
    """The width of a token's keys in the cache of a layer."""
    with contextlib.suppress(Exception):  # a config may lack these, or have them layer by layer
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return int(heads * (getattr(config, "head_dim", None) or hidden // config.num_attention_heads))
    return hidden


def _has_recurrent_layers(model: Any) -> bool:
    """Whether tokens also meet in a convolution or in a state, and not in attention alone."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    has_convolution = any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules())
    return has_convolution or "linear_attention" in layer_types
