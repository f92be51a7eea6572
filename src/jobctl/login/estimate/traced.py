"""A Model from the answer of ranks/worker/tracer.py, for an architecture that has no formula."""

from collections.abc import Callable
from typing import NamedTuple

from jobctl.core.store.files import Json
from jobctl.login.estimate import NoEstimate, architectures
from jobctl.login.estimate.model import Growth, Layers, Linear, Measured, Model

# Weights in these forms cannot be trained, so a run needs a copy in 16 bits.
_PUBLISHED_FORMS = ("mxfp4", "fp8")


class Request(NamedTuple):
    """The arguments of the tracer's `trace`."""

    config: Json
    kind: str
    labels: int | None
    eager: bool
    half: bool


Tracer = Callable[[Request], Json]  # raises NoEstimate where it cannot run


def model_of(
    config: Json,
    tracer: Tracer,
    *,
    labels: int | None = None,
    with_images: bool = False,
    eager: bool = False,
    half: bool = True,
) -> Model:
    """By the architecture's formula if it has one, since that takes no time."""
    name = config.get("model_type")
    if not name or not isinstance(name, str):
        raise NoEstimate("config.json has no model_type")
    stored_as = _stored_as(config)
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if architectures.has_formula(config):
        return architectures.read(config, labels)._replace(stored_as=stored_as)

    kind = "causal"
    if labels:
        kind = "classifier"
    elif config.get("is_encoder_decoder"):
        kind = "seq2seq"
    elif with_images:
        kind = "images"
    request = Request(config, kind, labels, eager, half)
    answer = tracer(request)
    if "failure" in answer:
        raise NoEstimate(f"the architecture {name} has no formula, and tracing it failed ({answer['failure']})")
    return _model(request, answer)._replace(stored_as=stored_as)


def _stored_as(config: Json) -> str | None:
    quantization = config.get("quantization_config")
    if not quantization:
        return None
    if isinstance(quantization, dict) and quantization.get("quant_method") in _PUBLISHED_FORMS:
        return str(quantization["quant_method"])
    raise NoEstimate("the model's weights are stored quantized")


def _model(request: Request, answer: Json) -> Model:
    stacks = [_layers(stack, answer, request.kind) for stack in answer["stacks"]]
    in_layers = sum(layers.depth * layers.parameters for layers in stacks)
    running = tuple(layers for layers in stacks if layers.runs)
    if not running:
        raise NoEstimate(f"the trace found no layers in {request.config['model_type']}")
    head = answer["head"]
    if request.labels:
        head = request.labels * answer["hidden"]
    return Model(
        architecture=request.config["model_type"],
        hidden=answer["hidden"],
        vocabulary=answer["vocabulary"],
        stacks=running,
        embedding=answer["embedding"],
        head=head,
        others=answer["parameters"] - answer["embedding"] - head - in_layers,
        norm="traced",
        activation="traced",
        eager=answer["eager"],
        labels=request.labels,
        attention_only=answer["attention_only"],
        is_recurrent=answer["is_recurrent"],
        idle_stacks=tuple(layers for layers in stacks if not layers.runs),
        outside_layers=_measured(answer["outside"], answer["lengths"]),
        largest_traced=answer["largest_module"],
    )


def _layers(stack: Json, answer: Json, kind: str) -> Layers:
    linears = tuple(Linear(**linear) for linear in stack["linears"])
    has_two_sides = kind == "seq2seq"
    on_source = has_two_sides and "encoder" in stack["path"].split(".")
    return Layers(
        depth=stack["depth"],
        linears=linears,
        norms=(),
        norm_parameters=stack["parameters"] - sum(linear.parameters for linear in linears),
        heads=0,
        query_width=0,
        key_width=answer["key_width"],
        inner_width=0,
        gated=False,
        on_source=on_source,
        crosses=has_two_sides and not on_source,
        path=stack["path"],
        measured=_measured(stack, answer["lengths"]),
    )


def _measured(part: Json, lengths: list[int]) -> Measured:
    return Measured(
        runs=part["runs"],
        kept_bytes={way: Growth.through(lengths, sizes) for way, sizes in part["kept_bytes"].items()},
        widest_bytes={way: Growth.through(lengths, sizes) for way, sizes in part["widest_bytes"].items()},
        input_bytes={way: Growth.through(lengths, sizes) for way, sizes in part["input_bytes"].items()},
        flops=Growth.through(lengths, part["flops"]),
    )
