"""Rendering a chat template as transformers does, which takes eight seconds to import."""

import functools
import json
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from jobctl.core.data.turns import REASONING_KEYS, Turn
from jobctl.core.examples import Chat

# Around what `{% generation %}` holds. They are no characters of Unicode, so no text has them.
ANSWER_START = "\ufdd0"
ANSWER_END = "\ufdd1"


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_enclose"), [], [], body).set_lineno(line)

    def _enclose(self, caller: Callable[[], str]) -> str:
        return ANSWER_START + caller() + ANSWER_END


@functools.cache
def compiled(template: str) -> jinja2.Template:
    """Raises jinja2.TemplateSyntaxError. A template from the hub is a stranger's code, so it runs in a sandbox."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": time.strftime}
    return environment.from_string(template)


def render_with_answers_enclosed(template: str, chat: Chat, special_tokens: dict[str, str]) -> str:
    variables = {"tools": None, "documents": None} | special_tokens | chat.options
    turns = [_with_reasoning_under_each_name(turn) for turn in chat.turns]
    return compiled(template).render(variables, messages=turns, add_generation_prompt=chat.awaits_answer)


def _with_reasoning_under_each_name(turn: Turn) -> Turn:
    for key in REASONING_KEYS:
        if key in turn:
            return {"thinking": turn[key]} | turn | {"reasoning_content": turn[key]}
    return turn


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own escapes HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
