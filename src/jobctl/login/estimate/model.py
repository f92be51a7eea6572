"""A transformer's shape, as far as it decides memory and work."""

from typing import NamedTuple


class Linear(NamedTuple):
    name: str  # within its layer, as PEFT matches it
    inputs: int
    outputs: int
    reads: str  # its input; linears that read the same tensor keep one copy of it for the backward pass
    bias: bool = False
    experts: int = 0
    chosen: int = 1  # of the experts, by each token
    is_module: bool = True  # to PEFT, whose target_modules reach the experts of only some architectures

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * (self.experts or 1)

    @property
    def parameters(self) -> int:
        if self.bias:
            return self.weights + self.outputs
        return self.weights


class Growth(NamedTuple):
    """An amount for one row, by its length."""

    per_token: float
    per_pair: float  # of tokens, as in attention

    @classmethod
    def through(cls, lengths: list[int], amounts: list[float]) -> "Growth":
        """The curve through the amounts at two lengths."""
        short, long = lengths
        per_short_token = amounts[0] / short
        per_long_token = amounts[1] / long
        per_pair = max(0.0, (per_long_token - per_short_token) / (long - short))
        return cls(max(0.0, per_long_token - per_pair * long), per_pair)

    def at(self, length: float) -> float:
        return length * (self.per_token + length * self.per_pair)


class Measured(NamedTuple):
    """What a trace found for one run of a layer. The keys are a precision and a tuning, such as `mixed frozen`."""

    runs: int  # in one forward pass, by all layers of this shape
    kept_bytes: dict[str, Growth]
    widest_bytes: dict[str, Growth]  # the largest of those tensors
    input_bytes: dict[str, Growth]  # in some models, several hidden states for each token
    flops: Growth


class Layers(NamedTuple):
    """Layers of one shape."""

    depth: int
    linears: tuple[Linear, ...]
    norms: tuple[int, ...]  # the width that each one normalises
    norm_parameters: int
    heads: int
    query_width: int
    key_width: int
    inner_width: int  # of the feed-forward parts that one token passes
    gated: bool
    causal: bool = True
    on_source: bool = False  # the encoder of an encoder-decoder model
    crosses: bool = False  # its decoder
    path: str = "model.layers.0"  # of the first
    measured: Measured | None = None  # in place of the formulas, and of the widths that only those read

    @property
    def runs(self) -> int:
        """How often such a layer runs in a forward pass. A few models loop over their layers."""
        if self.measured:
            return self.measured.runs
        return self.depth

    @property
    def parameters(self) -> int:
        """The parameters of one layer."""
        return sum(linear.parameters for linear in self.linears) + self.norm_parameters

    @property
    def expert_linears(self) -> list[Linear]:
        return [linear for linear in self.linears if linear.experts]


class Model(NamedTuple):
    architecture: str
    hidden: int
    vocabulary: int
    stacks: tuple[Layers, ...]
    embedding: int  # parameters, as are the next two
    head: int  # 0 if it shares the embedding's
    others: int
    norm: str  # layer | rms | rms32 (scales in float32) | t5
    activation: str
    dropout: bool = False
    attention_dropout: bool = False
    eager: bool = False  # holds the attention scores, unless told to use flash attention
    positions: int | None = None  # where no longer input is possible
    labels: int | None = None  # of a classifier
    attention_only: bool = True  # no convolution or state carries one token to another
    stored_as: str | None = None  # a quantized form, which the figures are not for
    # Only a traced model has these.
    is_recurrent: bool = False
    idle_stacks: tuple[Layers, ...] = ()  # that text does not pass, such as a vision tower
    outside_layers: Measured | None = None
    largest_traced: int = 0

    @property
    def all_stacks(self) -> tuple[Layers, ...]:
        return self.stacks + self.idle_stacks

    @property
    def is_traced(self) -> bool:
        return self.outside_layers is not None

    @property
    def has_experts(self) -> bool:
        return any("expert" in linear.name or linear.experts for layers in self.stacks for linear in layers.linears)

    @property
    def parameters(self) -> int:
        in_layers = sum(layers.depth * layers.parameters for layers in self.all_stacks)
        return self.embedding + self.head + self.others + in_layers

    @property
    def dense_weights(self) -> int:
        """The weights of all linears but the experts."""
        total = 0
        for layers in self.all_stacks:
            total += layers.depth * sum(linear.weights for linear in layers.linears if not linear.experts)
        return total

    @property
    def depth(self) -> int:
        return sum(layers.runs for layers in self.stacks)

    @property
    def has_encoder(self) -> bool:
        return any(layers.on_source for layers in self.stacks)

    @property
    def largest_module(self) -> int:
        """The most parameters that ZeRO-3 has to gather at once. A layer's experts are one module."""
        modules = [self.embedding, self.head, self.largest_traced]
        for layers in self.stacks:
            modules += [linear.parameters for linear in layers.linears]
            modules.append(sum(linear.weights for linear in layers.expert_linears))
        return max(modules)
