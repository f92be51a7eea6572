"""JobSpec → batch script."""

import functools
import re
import shlex

import jinja2

from jobctl.core.backends.ranks import srun_command
from jobctl.core.backends.submitting import fits_in_script
from jobctl.core.store.spec import JobSpec, Options, Shape


def directives(options: Options) -> list[str]:
    """As sbatch reads an #SBATCH line, which is not as a shell would."""
    return [_directive(name, value) for name, value in options.items() if fits_in_script(value)]


def _directive(name: str, value: str | bool) -> str:
    if value is True:
        return f"--{name}"
    return f"--{name}={quoted(str(value))}"


def quoted(value: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return value
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return f'"{escaped}"'


def render(template: str, spec: JobSpec, shape: Shape, *, kind: str, setup: list[str], supervisor: list[str]) -> str:
    return _compiled(template).render(
        name=spec.name,
        kind=kind,
        directives=directives(shape.sbatch),
        workdir=spec.workdir,
        setup=setup,
        variables=list(shape.env),
        srun=shlex.join(srun_command(shape)),
        own_script=spec.program.script if spec.program and spec.batch and shape is spec.train else None,
        supervisor=f'{shlex.join(supervisor)} "$@"',
    )


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # The default, {#, is bash's ${#array[@]}.
        comment_start_string="{##",
        comment_end_string="##}",
    )
    environment.filters["shell"] = shlex.quote
    environment.filters["one_line"] = lambda text: " ".join(str(text).split())
    return environment.from_string(template)
