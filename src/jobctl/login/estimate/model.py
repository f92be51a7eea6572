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

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * (self.experts or 1)

    @property
    def parameters(self) -> int:
        if self.bias:
            return self.weights + self.outputs
        return self.weights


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

    @property
    def parameters(self) -> int:
        in_layers = sum(layers.depth * layers.parameters for layers in self.stacks)
        return self.embedding + self.head + self.others + in_layers

    @property
    def dense_weights(self) -> int:
        """The weights of all linears but the experts."""
        total = 0
        for layers in self.stacks:
            total += layers.depth * sum(linear.weights for linear in layers.linears if not linear.experts)
        return total

    @property
    def depth(self) -> int:
        return sum(layers.depth for layers in self.stacks)

    @property
    def has_encoder(self) -> bool:
        return any(layers.on_source for layers in self.stacks)

    @property
    def largest_module(self) -> int:
        """The most parameters that ZeRO-3 has to gather at once. A layer's experts are one module."""
        modules = [self.embedding, self.head]
        for layers in self.stacks:
            modules += [linear.parameters for linear in layers.linears]
            modules.append(sum(linear.weights for linear in layers.expert_linears))
        return max(modules)
