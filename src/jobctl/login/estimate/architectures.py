"""config.json → Model, for each architecture whose parameter count is tested against transformers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jobctl.core.store.files import Json
from jobctl.login.estimate import NoEstimate
from jobctl.login.estimate.model import Layers, Linear, Model


class _Config(dict[str, Any]):
    def size(self, *names: str, default: int | None = None) -> int:
        """The positive number under the first of these names that the config has."""
        value = next((self[name] for name in names if self.get(name) is not None), default)
        if type(value) is not int or not 0 < value < 2**31:
            raise NoEstimate(f"the model's config.json has no usable {names[0]}")
        return value

    def has_any(self, *names: str) -> bool:
        return any(self.get(name) for name in names)


def has_formula(config: Json) -> bool:
    """BERT and BART can also be set up as decoders alone, which the formulas are not for."""
    if config["model_type"] not in KNOWN:
        return False
    build, _ = KNOWN[config["model_type"]]
    if build is _bert:
        return not config.get("is_decoder")
    if build is _bart:
        return config.get("is_encoder_decoder") is not False
    return True


def read(config: Json, labels: int | None = None) -> Model:
    """The language model that the config describes or, with `labels`, the classifier. It must have a formula."""
    name = config["model_type"]
    build, defaults = KNOWN[name]
    try:
        model = build(_Config(defaults | config))
    except TypeError as error:
        raise NoEstimate(f"the model's config.json has a value of the wrong type ({error})") from None

    is_encoder = build in (_bert, _modernbert)
    if labels is None:
        if is_encoder:
            raise NoEstimate(f"{name} is an encoder, which is only for task: classification")
        return model
    if model.has_encoder:
        raise NoEstimate(f"jobctl does not know {name} as a classifier")
    head = labels * model.hidden
    others = model.others
    if is_encoder:
        head += labels  # its bias
    if build is _bert and name != "bert":  # what is BERT's pooler is part of its relatives' heads
        pooler = model.hidden * (model.hidden + 1)
        head += pooler
        others -= pooler
    return model._replace(head=head, others=others, labels=labels)


class _AttentionNames(NamedTuple):
    module: str
    inputs: tuple[str, ...]  # the projections to queries, keys and values, or one that makes all three
    output: str


class _FeedForwardNames(NamedTuple):
    ups: tuple[str, ...]
    down: str


_QKV = ("q_proj", "k_proj", "v_proj")


def _attention(
    names: _AttentionNames, hidden: int, query_width: int, key_width: int, *, bias: bool, output_bias: bool
) -> list[Linear]:
    widths = [query_width, key_width, key_width]
    if len(names.inputs) == 1:
        widths = [sum(widths)]
    linears = [
        Linear(f"{names.module}.{name}", hidden, width, reads=names.module, bias=bias)
        for name, width in zip(names.inputs, widths, strict=True)
    ]
    linears.append(Linear(f"{names.module}.{names.output}", query_width, hidden, reads="attended", bias=output_bias))
    return linears


def _feed_forward(
    names: _FeedForwardNames, hidden: int, inner: int, *, bias: bool, fused: bool = False
) -> list[Linear]:
    """The linears of a feed-forward part. With `fused`, one matrix is both the gate and the up projection."""
    up_width = 2 * inner if fused else inner
    linears = [Linear(name, hidden, up_width, reads="mlp", bias=bias) for name in names.ups]
    linears.append(Linear(names.down, inner, hidden, reads="inner", bias=bias))
    return linears


def _gated_names(module: str) -> _FeedForwardNames:
    return _FeedForwardNames((f"{module}.gate_proj", f"{module}.up_proj"), f"{module}.down_proj")


def _untied_head_parameters(config: _Config, hidden: int) -> int:
    if config.get("tie_word_embeddings"):
        return 0
    return config.size("vocab_size") * hidden


def _llama(config: _Config) -> Model:
    """Llama and its many relatives, with or without experts."""
    name = config["model_type"]
    hidden = config.size("hidden_size")
    stacks = _llama_stacks(config, hidden)
    vocabulary = config.size("vocab_size")
    scales_in_float32 = name.startswith(("gemma", "olmo2", "olmo3"))
    return Model(
        architecture=name,
        hidden=hidden,
        vocabulary=vocabulary,
        stacks=tuple(layers for layers in stacks if layers.depth),
        embedding=vocabulary * hidden,
        head=_untied_head_parameters(config, hidden),
        others=hidden,
        norm="rms32" if scales_in_float32 else "rms",
        activation="silu",  # Gemma's GELU is also one kernel
        attention_dropout=config.has_any("attention_dropout"),
        eager=name == "gemma2",  # for its capped scores
    )


def _llama_stacks(config: _Config, hidden: int) -> list[Layers]:
    """The dense layers, and then any layers with experts."""
    name = config["model_type"]
    heads = config.size("num_attention_heads")
    head_width = config.size("head_dim", default=hidden // heads)
    query_width = heads * head_width
    key_width = config.size("num_key_value_heads", default=heads) * head_width
    attention = _llama_attention(config, hidden, query_width, key_width)

    norms: tuple[int, ...] = (hidden, hidden)
    if name in ("gemma2", "gemma3_text"):
        norms += (hidden, hidden)
    norm_parameters = sum(norms)
    if name in ("qwen3", "qwen3_moe", "gemma3_text"):  # queries and keys are normalised head by head
        norms += (query_width, key_width)
        norm_parameters += 2 * head_width
    elif name in ("olmo2", "olmo3", "olmoe"):  # over all heads at once
        norms += (query_width, key_width)
        norm_parameters += query_width + key_width

    depth = config.size("num_hidden_layers")
    inner = config.size("intermediate_size")
    fused = name == "phi3"
    names = _gated_names("mlp")
    if fused:
        names = _FeedForwardNames(("mlp.gate_up_proj",), "mlp.down_proj")
    feed_forward = _feed_forward(names, hidden, inner, bias=config.has_any("mlp_bias"), fused=fused)
    linears = (*attention, *feed_forward)
    dense = Layers(depth, linears, norms, norm_parameters, heads, query_width, key_width, inner, gated=True)
    if name not in ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe"):
        return [dense]

    sparse_depth = _sparse_depth(config, depth)
    experts, routed_width = _experts(config, hidden)
    return [
        dense._replace(depth=depth - sparse_depth),
        dense._replace(depth=sparse_depth, linears=(*attention, *experts), inner_width=routed_width),
    ]


def _llama_attention(config: _Config, hidden: int, query_width: int, key_width: int) -> list[Linear]:
    name = config["model_type"]
    ignores_bias_key = name in ("mistral", "mixtral", "phi3", "qwen2", "qwen2_moe")
    output_bias = config.has_any("attention_bias") and not ignores_bias_key
    bias = output_bias or name == "qwen2" or (name == "qwen2_moe" and config.has_any("qkv_bias"))
    names = _AttentionNames("self_attn", _QKV, "o_proj")
    if name == "phi3":
        names = names._replace(inputs=("qkv_proj",))
    return _attention(names, hidden, query_width, key_width, bias=bias, output_bias=output_bias)


def _sparse_depth(config: _Config, depth: int) -> int:
    """The number of layers that have experts."""
    step = config.size("decoder_sparse_step", default=1)
    dense_indexes = config.get("mlp_only_layers") or ()
    exceptions = {index for index in dense_indexes if index < depth and (index + 1) % step == 0}
    return depth // step - len(exceptions)


def _experts(config: _Config, hidden: int) -> tuple[list[Linear], int]:
    """The linears of a layer's router and experts, and the inner width that one token passes."""
    count = config.size("num_experts", "num_local_experts")
    chosen = config.size("num_experts_per_tok")
    if "qwen" in config["model_type"]:
        inner = config.size("moe_intermediate_size")
    else:
        inner = config.size("intermediate_size")
    linears = [
        Linear("mlp.gate", hidden, count, reads="mlp"),
        Linear("mlp.experts.gate_up_proj", hidden, 2 * inner, reads="routed", experts=count, chosen=chosen),
        Linear("mlp.experts.down_proj", inner, hidden, reads="expert", experts=count, chosen=chosen),
    ]
    if config["model_type"] != "qwen2_moe":
        return linears, chosen * inner
    shared_inner = config.size("shared_expert_intermediate_size")
    linears += _feed_forward(_gated_names("mlp.shared_expert"), hidden, shared_inner, bias=False)
    linears.append(Linear("mlp.shared_expert_gate", hidden, 1, reads="mlp"))
    return linears, chosen * inner + shared_inner


_GPT2_MLP = _FeedForwardNames(("mlp.c_fc",), "mlp.c_proj")
_NEOX_MLP = _FeedForwardNames(("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h")
_GPT_NAMES = {
    "gpt2": (_AttentionNames("attn", ("c_attn",), "c_proj"), _GPT2_MLP),
    "gpt_neox": (_AttentionNames("attention", ("query_key_value",), "dense"), _NEOX_MLP),
    "falcon": (_AttentionNames("self_attention", ("query_key_value",), "dense"), _NEOX_MLP),
    "bloom": (_AttentionNames("self_attention", ("query_key_value",), "dense"), _NEOX_MLP),
    "opt": (_AttentionNames("self_attn", _QKV, "out_proj"), _FeedForwardNames(("fc1",), "fc2")),
    "phi": (_AttentionNames("self_attn", _QKV, "dense"), _FeedForwardNames(("mlp.fc1",), "mlp.fc2")),
    "starcoder2": (_AttentionNames("self_attn", _QKV, "o_proj"), _GPT2_MLP),
}


def _gpt(config: _Config) -> Model:
    """Decoders with LayerNorm and a plain feed-forward part."""
    name = config["model_type"]
    hidden = config.size("hidden_size", "n_embd", "n_embed")
    heads = config.size("num_attention_heads", "n_head")
    vocabulary = config.size("vocab_size")
    layers = _gpt_layers(config, hidden, heads)

    others = 2 * hidden  # the final norm
    positions = None
    if name in ("gpt2", "opt"):
        positions = config.size("n_positions", "max_position_embeddings")
        others += positions * hidden
    if name in ("opt", "bloom"):  # OPT has two more positions, and BLOOM a norm after the embedding
        others += 2 * hidden
    embedding_width = config.size("word_embed_proj_dim", default=hidden)
    if embedding_width != hidden:  # a projection in, and one out
        others += 2 * embedding_width * hidden
    head = _untied_head_parameters(config, embedding_width)
    if name == "phi":
        head += vocabulary  # its bias
    return Model(
        architecture=name,
        hidden=hidden,
        vocabulary=vocabulary,
        stacks=(layers,),
        embedding=vocabulary * embedding_width,
        head=head,
        others=others,
        norm="layer",
        activation=str(config.get("activation_function") or config.get("hidden_act") or "gelu"),
        dropout=config.has_any("resid_pdrop", "hidden_dropout", "dropout", "residual_dropout"),
        attention_dropout=config.has_any("attn_pdrop", "attention_dropout"),
        eager=name == "bloom",
        positions=positions,
    )


def _gpt_layers(config: _Config, hidden: int, heads: int) -> Layers:
    inner = config.size("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
    key_width = _gpt_key_heads(config, heads) * (hidden // heads)
    norms = (hidden,) * _gpt_norm_count(config)
    bias = all(config.get(key, True) for key in ("bias", "use_bias", "enable_bias"))
    attention_bias = bias and bool(config.get("attention_bias", True))
    attention_names, feed_forward_names = _GPT_NAMES[config["model_type"]]
    linears = (
        *_attention(attention_names, hidden, hidden, key_width, bias=attention_bias, output_bias=attention_bias),
        *_feed_forward(feed_forward_names, hidden, inner, bias=bias),
    )
    depth = config.size("num_hidden_layers", "n_layer")
    norm_parameters = 2 * sum(norms)  # a scale and a bias
    return Layers(depth, linears, norms, norm_parameters, heads, hidden, key_width, inner, gated=False)


def _gpt_key_heads(config: _Config, heads: int) -> int:
    if config["model_type"] != "falcon":
        return config.size("num_key_value_heads", default=heads)
    if config.get("new_decoder_architecture"):
        return config.size("num_kv_heads", default=heads)
    if config["multi_query"]:
        return 1
    return heads


def _gpt_norm_count(config: _Config) -> int:
    is_falcon = config["model_type"] == "falcon"
    if is_falcon and config.get("new_decoder_architecture"):
        return config.size("num_ln_in_parallel_attn", default=2)
    if config["model_type"] == "phi" or (is_falcon and config["parallel_attn"]):
        return 1
    return 2


def _with_cross_attention(layers: Layers, names: _AttentionNames, hidden: int, *, bias: bool) -> Layers:
    query, key, value, out = _attention(
        names, hidden, layers.query_width, layers.key_width, bias=bias, output_bias=bias
    )
    return layers._replace(
        linears=(*layers.linears, query, key._replace(reads="source"), value._replace(reads="source"), out),
        norms=(*layers.norms, hidden),
        norm_parameters=layers.norm_parameters * 3 // 2,  # a third norm like the two
        crosses=True,
    )


def _t5(config: _Config) -> Model:
    hidden = config.size("d_model")
    heads = config.size("num_heads")
    inner = config.size("d_ff")
    depth = config.size("num_layers")
    width = heads * config.size("d_kv")
    vocabulary = config.size("vocab_size")
    feed_forward_kind = str(config["feed_forward_proj"])
    gated = feed_forward_kind.startswith("gated")
    activation = feed_forward_kind.removeprefix("gated-")
    if feed_forward_kind == "gated-gelu":
        activation = "gelu_new"

    attention_names = _AttentionNames("SelfAttention", ("q", "k", "v"), "o")
    feed_forward_names = _FeedForwardNames(("DenseReluDense.wi",), "DenseReluDense.wo")
    if gated:
        feed_forward_names = feed_forward_names._replace(ups=("DenseReluDense.wi_0", "DenseReluDense.wi_1"))
    linears = (
        *_attention(attention_names, hidden, width, width, bias=False, output_bias=False),
        *_feed_forward(feed_forward_names, hidden, inner, bias=False),
    )
    # Not causal in the decoder either: with a bias for each distance, the masked half is computed too.
    layers = Layers(depth, linears, (hidden, hidden), 2 * hidden, heads, width, width, inner, gated, causal=False)
    decoder = _with_cross_attention(layers, attention_names._replace(module="EncDecAttention"), hidden, bias=False)
    decoder = decoder._replace(depth=config.size("num_decoder_layers", default=depth))
    distance_biases = heads * config.size("relative_attention_num_buckets", default=32)
    return Model(
        architecture=config["model_type"],
        hidden=hidden,
        vocabulary=vocabulary,
        stacks=(layers._replace(on_source=True), decoder),
        embedding=vocabulary * hidden,
        head=_untied_head_parameters(config, hidden),
        others=2 * (hidden + distance_biases),  # with the final norm, on each side
        norm="t5",
        activation=activation,
        dropout=config.has_any("dropout_rate"),
        attention_dropout=config.has_any("dropout_rate"),
        eager=True,
    )


def _bart(config: _Config) -> Model:
    hidden = config.size("d_model")
    vocabulary = config.size("vocab_size")
    positions = config.size("max_position_embeddings")
    encoder = _bart_layers(config, "encoder", hidden)._replace(causal=False, on_source=True)
    cross_names = _AttentionNames("encoder_attn", _QKV, "out_proj")
    decoder = _with_cross_attention(_bart_layers(config, "decoder", hidden), cross_names, hidden, bias=True)
    others_per_side = hidden * (positions + 2) + 2 * hidden  # the positions, and a norm after the embedding
    if config["model_type"] == "mbart":
        others_per_side += 2 * hidden  # a final norm
    return Model(
        architecture=config["model_type"],
        hidden=hidden,
        vocabulary=vocabulary,
        stacks=(encoder, decoder),
        embedding=vocabulary * hidden,
        head=3 * _untied_head_parameters(config, hidden),  # each side then has an embedding of its own too
        others=2 * others_per_side,
        norm="layer",
        activation=str(config.get("activation_function", "gelu")),
        dropout=config.has_any("dropout"),
        attention_dropout=config.has_any("attention_dropout"),
        positions=positions,
    )


def _bart_layers(config: _Config, side: str, hidden: int) -> Layers:
    depth = config.size(f"{side}_layers")
    heads = config.size(f"{side}_attention_heads")
    inner = config.size(f"{side}_ffn_dim")
    attention_names = _AttentionNames("self_attn", _QKV, "out_proj")
    linears = (
        *_attention(attention_names, hidden, hidden, hidden, bias=True, output_bias=True),
        *_feed_forward(_FeedForwardNames(("fc1",), "fc2"), hidden, inner, bias=True),
    )
    return Layers(depth, linears, (hidden, hidden), 4 * hidden, heads, hidden, hidden, inner, gated=False)


def _bert(config: _Config) -> Model:
    hidden = config.size("dim", "hidden_size")
    inner = config.size("hidden_dim", "intermediate_size")
    heads = config.size("n_heads", "num_attention_heads")
    depth = config.size("n_layers", "num_hidden_layers")
    vocabulary = config.size("vocab_size")
    positions = config.size("max_position_embeddings")
    if config["model_type"] == "distilbert":
        attention_names = _AttentionNames("attention", ("q_lin", "k_lin", "v_lin"), "out_lin")
        feed_forward_names = _FeedForwardNames(("ffn.lin1",), "ffn.lin2")
        segments = 0
    else:
        attention_names = _AttentionNames("attention", ("self.query", "self.key", "self.value"), "output.dense")
        feed_forward_names = _FeedForwardNames(("intermediate.dense",), "output.dense")
        segments = config.size("type_vocab_size", default=2)
    linears = (
        *_attention(attention_names, hidden, hidden, hidden, bias=True, output_bias=True),
        *_feed_forward(feed_forward_names, hidden, inner, bias=True),
    )
    norms = (hidden, hidden)
    layers = Layers(depth, linears, norms, 4 * hidden, heads, hidden, hidden, inner, gated=False, causal=False)
    embedding_norm = 2 * hidden
    pooler = hidden * (hidden + 1)
    return Model(
        architecture=config["model_type"],
        hidden=hidden,
        vocabulary=vocabulary,
        stacks=(layers,),
        embedding=vocabulary * hidden,
        head=0,
        others=hidden * (positions + segments) + embedding_norm + pooler,
        norm="layer",
        activation="gelu",
        dropout=config.has_any("hidden_dropout_prob", "dropout"),
        attention_dropout=config.has_any("attention_probs_dropout_prob", "attention_dropout"),
        positions=positions,
    )


def _modernbert(config: _Config) -> Model:
    hidden = config.size("hidden_size")
    inner = config.size("intermediate_size")
    heads = config.size("num_attention_heads")
    depth = config.size("num_hidden_layers")
    vocabulary = config.size("vocab_size")
    bias = config.has_any("attention_bias")
    feed_forward_names = _FeedForwardNames(("mlp.Wi",), "mlp.Wo")
    linears = (
        *_attention(_AttentionNames("attn", ("Wqkv",), "Wo"), hidden, hidden, hidden, bias=bias, output_bias=bias),
        *_feed_forward(feed_forward_names, hidden, inner, bias=config.has_any("mlp_bias"), fused=True),
    )
    norms = (hidden, hidden)
    layers = Layers(depth, linears, norms, 2 * hidden, heads, hidden, hidden, inner, gated=True, causal=False)
    return Model(
        architecture="modernbert",
        hidden=hidden,
        vocabulary=vocabulary,
        stacks=(layers,),
        embedding=vocabulary * hidden,
        head=0,
        others=hidden * (hidden + 2),
        norm="layer",
        activation="gelu",
        positions=config.size("max_position_embeddings", default=8192),
    )


_TIED: Json = {"tie_word_embeddings": True}
_GEMMA: Json = _TIED | {"head_dim": 256}
# By model_type: the function that reads the config, and transformers' defaults for keys that config.json leaves out.
KNOWN: dict[str, tuple[Callable[[_Config], Model], Json]] = {
    "llama": (_llama, {}),
    "mistral": (_llama, {"num_key_value_heads": 8}),
    "qwen2": (_llama, {"num_key_value_heads": 32}),
    "qwen3": (_llama, {"num_key_value_heads": 32, "head_dim": 128}),
    "gemma": (_llama, _GEMMA | {"num_key_value_heads": 16}),
    "gemma2": (_llama, _GEMMA | {"num_key_value_heads": 4}),
    "gemma3_text": (_llama, _GEMMA | {"num_key_value_heads": 4}),
    "phi3": (_llama, {}),
    "olmo2": (_llama, {}),
    "olmo3": (_llama, {}),
    "granite": (_llama, {}),
    "smollm3": (_llama, _TIED | {"num_key_value_heads": 4}),
    "mixtral": (_llama, {"num_key_value_heads": 8}),
    "qwen2_moe": (_llama, {"num_key_value_heads": 16, "qkv_bias": True}),
    "qwen3_moe": (_llama, {"num_key_value_heads": 4}),
    "olmoe": (_llama, {}),
    "gpt2": (_gpt, _TIED | {"activation_function": "gelu_new"}),
    "gpt_neox": (_gpt, {}),
    "falcon": (_gpt, _TIED | {"bias": False, "multi_query": True, "parallel_attn": True}),
    "bloom": (_gpt, _TIED),
    "opt": (_gpt, _TIED | {"activation_function": "relu"}),
    "phi": (_gpt, {"hidden_act": "gelu_new"}),
    "starcoder2": (_gpt, _TIED | {"num_key_value_heads": 2}),
    "t5": (_t5, _TIED | {"feed_forward_proj": "relu", "dropout_rate": 0.1, "d_kv": 64}),
    "mt5": (_t5, _TIED | {"feed_forward_proj": "gated-gelu", "dropout_rate": 0.1, "d_kv": 64}),
    "bart": (_bart, _TIED),
    "mbart": (_bart, _TIED),
    "bert": (_bert, {}),
    "roberta": (_bert, {}),
    "xlm-roberta": (_bert, {}),
    "distilbert": (_bert, {}),
    "modernbert": (_modernbert, {}),
}
