"""How a model is trained, as plain data: the input of the memory and speed formulas."""

from typing import NamedTuple

from jobctl.login.estimate.adapters import Adapter
from jobctl.login.estimate.model import Layers, Model

FLOAT32_BYTES = 4
HALF_BYTES = 2
PRESETS = ("none", "zero1", "zero2", "zero3", "zero1_offload", "zero2_offload", "zero3_offload")


class Batch(NamedTuple):
    """The padded lengths of a rank's rows, in tokens."""

    length: float
    source_length: float = 0  # an encoder's input

    @property
    def total_length(self) -> float:
        return self.length + self.source_length

    def length_in(self, layers: Layers) -> float:
        if layers.on_source:
            return self.source_length
        if layers.crosses and layers.measured:  # a trace does not tell what a decoder keeps of the source
            return max(self.length, self.total_length / 2)
        return self.length


class Training(NamedTuple):
    model: Model
    batch_size: int = 1
    accumulation: int = 1
    nodes: int = 1
    ranks_per_node: int = 1
    half: bool = True  # bf16 or fp16
    loaded_bytes: int | None = None  # of a weight, where model.dtype chooses
    has_float32_adapter: bool = True  # the worker's is, also where TRL alone would cast QLoRA's down
    tf32: bool = False
    engine: str = "ddp"  # | deepspeed | fsdp
    stage: int = 0  # ZeRO's, or the one that FSDP amounts to
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    bucket: int | None = None  # DeepSpeed's reduce_bucket_size, unless it is "auto"
    moment_bytes: float | None = None  # for each weight, where the optimizer is not AdamW
    fused: bool = True  # else torch's AdamW works on a copy of one moment
    adapter: Adapter | None = None
    quantized_bits: int | None = None
    checkpointing: bool = True
    attention: str | None = None  # attn_implementation
    whole_logits: bool = False  # TRL's trainers compute them a tile at a time
    layout: str | None = None  # of regrouped rows: flat | padded
    pairs: bool = False  # a row is a chosen and a rejected answer
    reference: str | None = None  # copy: a second model; pass: only a second forward pass
    generated: int = 0  # the most tokens that are generated for a row
    generation_rows: int = 0  # that a rank generates for at once
    vllm: bool = False
    vllm_share: float = 0.0  # of the GPU, unless it runs on a server

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.accumulation * self.ranks

    @property
    def sequences_per_example(self) -> int:
        return 2 if self.pairs else 1

    @property
    def rows(self) -> int:
        """The sequences in one forward pass."""
        return self.batch_size * self.sequences_per_example

    @property
    def trained(self) -> int:
        """The number of parameters that are trained."""
        if self.adapter:
            return self.adapter.parameters
        return self.model.parameters

    @property
    def value_bytes(self) -> int:
        """The size of one value of an activation."""
        return HALF_BYTES if self.half else FLOAT32_BYTES

    @property
    def residual_bytes(self) -> int:
        """The size of one value between layers, which autocast leaves in float32."""
        if self.autocasts:
            return FLOAT32_BYTES
        return self.value_bytes

    @property
    def weight_bytes(self) -> int:
        """The size of a weight as the worker loads it: 16 bits only if frozen, or DeepSpeed keeps the float32 copy."""
        if self.engine == "deepspeed":
            return self.value_bytes
        if self.loaded_bytes:
            return self.loaded_bytes
        if self.adapter:
            return self.value_bytes
        return FLOAT32_BYTES

    @property
    def trained_bytes(self) -> int:
        """The size of a trained weight. PEFT keeps adapters in float32, unless TRL or DeepSpeed casts them."""
        is_cast = self.engine == "deepspeed" or (self.quantized_bits and not self.has_float32_adapter)
        if self.adapter and not is_cast:
            return FLOAT32_BYTES
        return self.weight_bytes

    @property
    def all_trained_bytes(self) -> int:
        """The size of all trained weights, and so of all gradients."""
        return self.trained * self.trained_bytes

    @property
    def autocasts(self) -> bool:
        """Whether float32 weights and their inputs are copied to 16 bits for each product."""
        return self.half and self.weight_bytes == FLOAT32_BYTES and self.engine == "ddp"

    @property
    def holds_scores(self) -> bool:
        return self.attention == "eager" or (self.model.eager and not self.flash)

    @property
    def flash(self) -> bool:
        return "flash" in (self.attention or "")

    @property
    def is_zero3(self) -> bool:
        return self.engine == "deepspeed" and self.stage == 3

    @property
    def sharding(self) -> str:
        """The value of the `deepspeed` key that shards like this, or fsdp."""
        if self.engine == "fsdp":
            return "fsdp"
        if self.engine != "deepspeed":
            return "none"
        if self.offloads_optimizer:
            return f"zero{self.stage}_offload"
        return f"zero{self.stage}"

    def with_preset(self, preset: str) -> "Training":
        """The same training under one of PRESETS."""
        if preset == "none":
            return self._replace(engine="ddp", stage=0, offloads_optimizer=False, offloads_weights=False, bucket=None)
        return self._replace(
            engine="deepspeed",
            stage=int(preset.removeprefix("zero").removesuffix("_offload")),
            offloads_optimizer=preset.endswith("_offload"),
            offloads_weights=preset == "zero3_offload",
            bucket=None,
        )
