"""config.json → Model, for each architecture whose parameter count is tested against transformers."""

from collections.abc import Callable
from typing import Any

from jobctl.core.store.files import Json
from jobctl.login.estimate import NoEstimate
from jobctl.login.estimate.model import Layers, Linear, Model


class _Config(dict[str, Any]):
    def size(self, *names: str, default: int | None = None) -> int:
        """By the first of these names that it has."""
        value = next((self[name] for name in names if self.get(name) is not None), default)
        if type(value) is not int or not 0 < value < 2**31:
            raise NoEstimate(f"the model's config.json has no usable {names[0]}")
        return value

    def drops(self, *names: str) -> bool:
        return any(self.get(name) for name in names)


def read(config: Json, labels: int | None = None) -> Model:
    """With `labels`, the classifier in place of the language model."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in KNOWN:
        raise NoEstimate(f"jobctl does not know the architecture {name}" if name else "config.json has no model_type")
    if config.get("quantization_config"):
        raise NoEstimate("the model's weights are stored quantized")
    build, defaults = KNOWN[name]
    try:
        model = build(_Config(defaults | config))
    except TypeError as error:
        raise NoEstimate(f"the model's config.json has a value of the wrong type ({error})") from None
    if labels is None and build in (_bert, _modernbert):
        raise NoEstimate(f"{name} is an encoder, which is only for task: classification")
    if labels is None:
        return model
    if model.has_encoder:
        raise NoEstimate(f"jobctl does not know {name} as a classifier")
    head = labels * (model.hidden + (build in (_bert, _modernbert)))
    dense = model.hidden * (model.hidden + 1) * (build is _bert and name != "bert")  # is part of their heads
    return model._replace(head=head + dense, others=model.others - dense, labels=labels)


def _attention(names: str, hidden: int, query: int, key: int, bias: bool, out_bias: bool) -> list[Linear]:
    """`names` are a prefix, then four projections, or two where the first makes queries, keys and values."""
    prefix, *inner, out = names.split()
    widths = [query, key, key] if len(inner) == 3 else [query + 2 * key]
    return [
        *(Linear(f"{prefix}.{name}", hidden, wide, prefix, bias) for name, wide in zip(inner, widths, strict=True)),
        Linear(f"{prefix}.{out}", query, hidden, "attended", out_bias),
    ]


def _feed_forward(names: str, hidden: int, inner: int, bias: bool, *, fused: bool = False) -> list[Linear]:
    *ups, down = names.split()
    return [
        *(Linear(name, hidden, inner * (1 + fused), "mlp", bias) for name in ups),
        Linear(down, inner, hidden, "inner", bias),
    ]


def _untied(config: _Config, hidden: int) -> int:
    return 0 if config.get("tie_word_embeddings") else config.size("vocab_size") * hidden


def _llama(config: _Config) -> Model:
    """And its many relatives, with or without experts."""
    name, hidden, heads = config["model_type"], config.size("hidden_size"), config.size("num_attention_heads")
    head_width = config.size("head_dim", default=hidden // heads)
    query, key = heads * head_width, config.size("num_key_value_heads", default=heads) * head_width
    bias = bool(config.get("attention_bias")) and name not in ("mistral", "mixtral", "phi3", "qwen2", "qwen2_moe")
    fused = name == "phi3"
    attention = _attention(
        "self_attn qkv_proj o_proj" if fused else "self_attn q_proj k_proj v_proj o_proj",
        *(hidden, query, key, bias or name == "qwen2" or (name == "qwen2_moe" and bool(config["qkv_bias"])), bias),
    )
    norms = (hidden,) * (4 if name in ("gemma2", "gemma3_text") else 2)
    by_head, whole = name in ("qwen3", "qwen3_moe", "gemma3_text"), name in ("olmo2", "olmo3", "olmoe")
    scales = sum(norms) + by_head * 2 * head_width + whole * (query + key)
    norms += (query, key) if by_head or whole else ()
    depth, inner = config.size("num_hidden_layers"), config.size("intermediate_size")
    names = "mlp.gate_up_proj mlp.down_proj" if fused else "mlp.gate_proj mlp.up_proj mlp.down_proj"
    mlp = _feed_forward(names, hidden, inner, bool(config.get("mlp_bias")), fused=fused)
    dense = Layers(depth, (*attention, *mlp), norms, scales, heads, query, key, inner, gated=True)
    stacks = [dense]
    if name in ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe"):
        step, plain = config.size("decoder_sparse_step", default=1), config.get("mlp_only_layers") or ()
        sparse = depth // step - len({index for index in plain if index < depth and (index + 1) % step == 0})
        experts, inner = _experts(config, hidden)
        stacks = [
            dense._replace(depth=depth - sparse),
            dense._replace(depth=sparse, linears=(*attention, *experts), inner_width=inner),
        ]
    vocabulary = config.size("vocab_size")
    return Model(
        *(name, hidden, vocabulary, tuple(each for each in stacks if each.depth), vocabulary * hidden),
        head=_untied(config, hidden),
        others=hidden,
        norm="rms32" if name.startswith(("gemma", "olmo2", "olmo3")) else "rms",
        activation="silu",  # Gemma's GELU is also one kernel
        attention_dropout=config.drops("attention_dropout"),
        eager=name == "gemma2",  # for its capped scores
    )


def _experts(config: _Config, hidden: int) -> tuple[list[Linear], int]:
    count, chosen = config.size("num_experts", "num_local_experts"), config.size("num_experts_per_tok")
    inner = config.size("moe_intermediate_size" if "qwen" in config["model_type"] else "intermediate_size")
    linears = [
        Linear("mlp.gate", hidden, count, "mlp"),
        Linear("mlp.experts.gate_up_proj", hidden, 2 * inner, "routed", experts=count, chosen=chosen),
        Linear("mlp.experts.down_proj", inner, hidden, "expert", experts=count, chosen=chosen),
    ]
    if config["model_type"] != "qwen2_moe":
        return linears, chosen * inner
    shared = config.size("shared_expert_intermediate_size")
    names = " ".join(f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down"))
    linears += [*_feed_forward(names, hidden, shared, False), Linear("mlp.shared_expert_gate", hidden, 1, "mlp")]
    return linears, chosen * inner + shared


_GPT_NAMES = {
    "gpt2": ("attn c_attn c_proj", "mlp.c_fc mlp.c_proj"),
    "gpt_neox": ("attention query_key_value dense", "mlp.dense_h_to_4h mlp.dense_4h_to_h"),
    "falcon": ("self_attention query_key_value dense", "mlp.dense_h_to_4h mlp.dense_4h_to_h"),
    "bloom": ("self_attention query_key_value dense", "mlp.dense_h_to_4h mlp.dense_4h_to_h"),
    "opt": ("self_attn q_proj k_proj v_proj out_proj", "fc1 fc2"),
    "phi": ("self_attn q_proj k_proj v_proj dense", "mlp.fc1 mlp.fc2"),
    "starcoder2": ("self_attn q_proj k_proj v_proj o_proj", "mlp.c_fc mlp.c_proj"),
}


def _gpt(config: _Config) -> Model:
    """Decoders with LayerNorm and a plain feed-forward part."""
    name, hidden = config["model_type"], config.size("hidden_size", "n_embd", "n_embed")
    heads, vocabulary = config.size("num_attention_heads", "n_head"), config.size("vocab_size")
    inner = config.size("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
    key_heads, norms = config.size("num_key_value_heads", default=heads), 1 if name == "phi" else 2
    if name == "falcon" and config.get("new_decoder_architecture"):
        key_heads, norms = config.size("num_kv_heads", default=heads), config.size("num_ln_in_parallel_attn", default=2)
    elif name == "falcon":
        key_heads, norms = 1 if config["multi_query"] else heads, 1 if config["parallel_attn"] else 2
    bias = all(config.get(key, True) for key in ("bias", "use_bias", "enable_bias"))
    key, attention_bias = key_heads * (hidden // heads), bias and bool(config.get("attention_bias", True))
    linears = (
        *_attention(_GPT_NAMES[name][0], hidden, hidden, key, attention_bias, attention_bias),
        *_feed_forward(_GPT_NAMES[name][1], hidden, inner, bias),
    )
    depth = config.size("num_hidden_layers", "n_layer")
    layers = Layers(depth, linears, (hidden,) * norms, 2 * hidden * norms, heads, hidden, key, inner, gated=False)
    positions = config.size("n_positions", "max_position_embeddings") if name in ("gpt2", "opt") else None
    width = config.size("word_embed_proj_dim", default=hidden)
    others = hidden * (2 + (positions or 0) + 2 * (name in ("opt", "bloom")) + 2 * width * (width != hidden))
    dropouts = ("resid_pdrop", "hidden_dropout", "dropout", "residual_dropout")
    return Model(
        *(name, hidden, vocabulary, (layers,), vocabulary * width),
        head=_untied(config, width) + vocabulary * (name == "phi"),
        others=others,
        norm="layer",
        activation=str(config.get("activation_function") or config.get("hidden_act") or "gelu"),
        dropout=config.drops(*dropouts),
        attention_dropout=config.drops("attn_pdrop", "attention_dropout"),
        eager=name == "bloom",
        positions=positions,
    )


def _with_cross_attention(layers: Layers, names: str, hidden: int, bias: bool) -> Layers:
    query, key, value, out = _attention(names, hidden, layers.query_width, layers.key_width, bias, bias)
    return layers._replace(
        linears=(*layers.linears, query, key._replace(reads="source"), value._replace(reads="source"), out),
        norms=(*layers.norms, hidden),
        norm_parameters=layers.norm_parameters * 3 // 2,
        crosses=True,
    )


def _t5(config: _Config) -> Model:
    hidden, heads, inner, depth = map(config.size, ("d_model", "num_heads", "d_ff", "num_layers"))
    width, kind, vocabulary = heads * config.size("d_kv"), str(config["feed_forward_proj"]), config.size("vocab_size")
    gated = kind.startswith("gated")
    names = " ".join(f"DenseReluDense.{name}" for name in (("wi_0", "wi_1", "wo") if gated else ("wi", "wo")))
    linears = (
        *_attention("SelfAttention q k v o", hidden, width, width, False, False),
        *_feed_forward(names, hidden, inner, False),
    )
    # Not causal in the decoder either: with a bias for each distance, the masked half is computed too.
    layers = Layers(depth, linears, (hidden, hidden), 2 * hidden, heads, width, width, inner, gated, causal=False)
    decoder = _with_cross_attention(layers, "EncDecAttention q k v o", hidden, False)
    stacks = (layers._replace(on_source=True), decoder._replace(depth=config.size("num_decoder_layers", default=depth)))
    return Model(
        *(config["model_type"], hidden, vocabulary, stacks, vocabulary * hidden),
        head=_untied(config, hidden),
        others=2 * (hidden + heads * config.size("relative_attention_num_buckets", default=32)),
        norm="t5",
        activation="gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"),
        dropout=config.drops("dropout_rate"),
        attention_dropout=config.drops("dropout_rate"),
        eager=True,
    )


def _bart(config: _Config) -> Model:
    hidden, vocabulary, positions = map(config.size, ("d_model", "vocab_size", "max_position_embeddings"))

    def stack(side: str) -> Layers:
        depth, heads, inner = (config.size(f"{side}_{key}") for key in ("layers", "attention_heads", "ffn_dim"))
        linears = (
            *_attention("self_attn q_proj k_proj v_proj out_proj", hidden, hidden, hidden, True, True),
            *_feed_forward("fc1 fc2", hidden, inner, True),
        )
        return Layers(depth, linears, (hidden, hidden), 4 * hidden, heads, hidden, hidden, inner, gated=False)

    stacks = (
        stack("encoder")._replace(causal=False, on_source=True),
        _with_cross_attention(stack("decoder"), "encoder_attn q_proj k_proj v_proj out_proj", hidden, True),
    )
    return Model(
        *(config["model_type"], hidden, vocabulary, stacks, vocabulary * hidden),
        head=3 * _untied(config, hidden),  # each side then has an embedding of its own too
        others=2 * hidden * (positions + 4 + 2 * (config["model_type"] == "mbart")),
        norm="layer",
        activation=str(config.get("activation_function", "gelu")),
        dropout=config.drops("dropout"),
        attention_dropout=config.drops("attention_dropout"),
        positions=positions,
    )


def _bert(config: _Config) -> Model:
    hidden, inner = config.size("dim", "hidden_size"), config.size("hidden_dim", "intermediate_size")
    heads, depth = config.size("n_heads", "num_attention_heads"), config.size("n_layers", "num_hidden_layers")
    vocabulary, positions = config.size("vocab_size"), config.size("max_position_embeddings")
    distilled = config["model_type"] == "distilbert"
    attention, mlp = (
        ("attention q_lin k_lin v_lin out_lin", "ffn.lin1 ffn.lin2")
        if distilled
        else ("attention self.query self.key self.value output.dense", "intermediate.dense output.dense")
    )
    linears = (*_attention(attention, hidden, hidden, hidden, True, True), *_feed_forward(mlp, hidden, inner, True))
    layers = Layers(depth, linears, (hidden, hidden), 4 * hidden, heads, hidden, hidden, inner, False, causal=False)
    segments = 0 if distilled else config.size("type_vocab_size", default=2)
    return Model(
        *(config["model_type"], hidden, vocabulary, (layers,), vocabulary * hidden),
        head=0,
        others=hidden * (positions + segments + hidden + 3),
        norm="layer",
        activation="gelu",
        dropout=config.drops("hidden_dropout_prob", "dropout"),
        attention_dropout=config.drops("attention_probs_dropout_prob", "attention_dropout"),
        positions=positions,
    )


def _modernbert(config: _Config) -> Model:
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    hidden, inner, heads, depth, vocabulary = map(config.size, keys)
    bias = bool(config.get("attention_bias"))
    linears = (
        *_attention("attn Wqkv Wo", hidden, hidden, hidden, bias, bias),
        *_feed_forward("mlp.Wi mlp.Wo", hidden, inner, bool(config.get("mlp_bias")), fused=True),
    )
    layers = Layers(depth, linears, (hidden, hidden), 2 * hidden, heads, hidden, hidden, inner, True, causal=False)
    others, positions = hidden * (hidden + 2), config.size("max_position_embeddings", default=8192)
    return Model(
        "modernbert",
        hidden,
        vocabulary,
        (layers,),
        vocabulary * hidden,
        0,
        others,
        "layer",
        "gelu",
        positions=positions,
    )


_TIED: Json = {"tie_word_embeddings": True}
_GEMMA: Json = _TIED | {"head_dim": 256}
# With what transformers takes for a key that config.json leaves out.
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
