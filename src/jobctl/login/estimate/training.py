"""How a model is trained, as plain data: the input of the memory and speed formulas."""

from typing import NamedTuple

from jobctl.login.estimate.adapters import Adapter
from jobctl.login.estimate.model import Model

PRESETS = ("none", "zero1", "zero2", "zero3", "zero1_offload", "zero2_offload", "zero3_offload")


class Batch(NamedTuple):
    """The padded lengths of a rank's rows, in tokens."""

    length: float
    source_length: float = 0  # an encoder's input


class Training(NamedTuple):
    model: Model
    batch_size: int = 1
    accumulation: int = 1
    nodes: int = 1
    ranks_per_node: int = 1
    half: bool = True  # bf16 or fp16
    loaded_bytes: int | None = None  # of a weight, where model.dtype chooses
    has_float32_adapter: bool = False  # also where TRL alone would cast QLoRA's down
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
    def rows(self) -> int:
        """In one forward pass."""
        return self.batch_size * (1 + self.pairs)

    @property
    def trained(self) -> int:
        return self.adapter.parameters if self.adapter else self.model.parameters

    @property
    def value_bytes(self) -> int:
        """Of an activation."""
        return 2 if self.half else 4

    @property
    def weight_bytes(self) -> int:
        """As the worker loads them: in 16 bits only if they are frozen, or DeepSpeed keeps the float32 copy."""
        if self.engine == "deepspeed":
            return self.value_bytes
        return self.loaded_bytes or (self.value_bytes if self.adapter else 4)

    @property
    def trained_bytes(self) -> int:
        """PEFT keeps adapters in float32, unless TRL or DeepSpeed casts them."""
        is_cast = self.engine == "deepspeed" or (self.quantized_bits and not self.has_float32_adapter)
        return 4 if self.adapter and not is_cast else self.weight_bytes

    @property
    def autocasts(self) -> bool:
        """Whether float32 weights and their inputs are copied to 16 bits for each product."""
        return self.half and self.weight_bytes == 4 and self.engine == "ddp"

    @property
    def holds_scores(self) -> bool:
        return self.attention == "eager" or (self.model.eager and not self.flash)

    @property
    def flash(self) -> bool:
        return "flash" in (self.attention or "")

    @property
    def sharding(self) -> str:
        """As the `deepspeed` key would name it, or fsdp."""
        if self.engine != "deepspeed":
            return "fsdp" if self.engine == "fsdp" else "none"
        return f"zero{self.stage}" + "_offload" * self.offloads_optimizer

    def under(self, preset: str) -> "Training":
        offloads = preset.endswith("_offload")
        return self._replace(
            engine="ddp" if preset == "none" else "deepspeed",
            stage=0 if preset == "none" else int(preset[4]),
            offloads_optimizer=offloads,
            offloads_weights=preset == "zero3_offload",
            bucket=None,
        )
