"""${key.path}, ${env:NAME} and ${run.dir}. `$${` is a literal `${`."""

import os

from jobctl.core.errors import suggest
from jobctl.core.limits import MOST_LEVELS
from jobctl.core.store import placeholders
from jobctl.login.config import credentials
from jobctl.login.config.document import KeyPath, Node
from jobctl.login.config.findings import Findings, VariableUse, dotted
from jobctl.login.config.secrets import Secrets, is_passed_on

_MOST_CHARACTERS = 1_000_000  # that all the references of a file give
_CHARACTERS_FOR_A_VALUE = 10  # so that empty values count too
_FILLED_IN_THE_JOB = ("env", "command", "args", "training", "deepspeed")


class _Unresolvable(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = cause
        self.remedy = remedy


class _AlreadyReported(Exception):
    """A reference names a value that has a problem of its own."""


def interpolate(findings: Findings, secrets: Secrets) -> None:
    resolver = _Resolver(findings, secrets)
    for path, node in findings.root.scalars():
        if _is_expanded_by_the_jobs_shell(path):
            node.value = str(node.value).replace("${env:", "${")
        else:
            resolver.resolve(path, node)
    for path, node in findings.root.scalars():
        late_names = placeholders.marked_names(str(node.value))
        if late_names and path[0] not in _FILLED_IN_THE_JOB and "env" not in path:
            cause = f"{dotted(path)} cannot use ${{{late_names[0]}}}, which is filled in only inside the job"
            findings.add(path, cause, "use it under env, command, args or training")
            node.clear()


def _is_expanded_by_the_jobs_shell(path: KeyPath) -> bool:
    is_setup_line = "setup" in path[-2:] and path[0] in ("setup", "gpu_types")
    return is_setup_line or path == ("local_dir",)


class _Resolver:
    def __init__(self, findings: Findings, secrets: Secrets) -> None:
        self._findings = findings
        self._secrets = secrets
        self._resolved: dict[int, Node] = {}  # holds each node, so that its id is not reused
        self._under_way: list[KeyPath] = []
        self._characters = 0

    def resolve(self, path: KeyPath, node: Node) -> None:
        if not isinstance(node.value, str) or "${" not in node.value or id(node) in self._resolved:
            return
        if self._characters > _MOST_CHARACTERS:  # which has been reported
            self._give_up(path, node)
            return
        self._require_no_circle(path)
        self._under_way.append(path)
        try:
            self._substitute(node, node.value)
        except _Unresolvable as failure:
            self._findings.add(path, f"{dotted(path)}: {failure.cause}", failure.remedy)
            node.clear()
        except _AlreadyReported:
            self._give_up(path, node)
        self._under_way.pop()
        self._resolved[id(node)] = node

    def _give_up(self, path: KeyPath, node: Node) -> None:
        self._findings.faulty_paths.append(path)
        node.clear()

    def _require_no_circle(self, path: KeyPath) -> None:
        if path in self._under_way:
            start = self._under_way.index(path)
            circle = " → ".join(map(dotted, [*self._under_way[start:], path]))
            raise _Unresolvable(f"these refer to each other: {circle}", "give one of them a value")
        if len(self._under_way) >= MOST_LEVELS:
            raise _Unresolvable(f"its references go over {MOST_LEVELS} levels deep", "refer to the value itself")

    def _substitute(self, node: Node, text: str) -> None:
        if "${" in placeholders.REFERENCE.sub(" ", text):
            raise _Unresolvable("a ${ is never closed", "close it with }, or write $${ for a literal ${")
        whole = placeholders.REFERENCE.fullmatch(text)
        if whole and whole[1] is not None:
            self._take_over(node, self._look_up(whole[1], node).copy())
        else:
            node.value = placeholders.REFERENCE.sub(lambda reference: self._as_text(reference[1], node), text)
        scalars = node.scalars()
        self._count(sum(len(scalar.value) + _CHARACTERS_FOR_A_VALUE for _, scalar in scalars))
        if any(len(path) > MOST_LEVELS for path, _ in scalars):
            raise _Unresolvable("it expands without bound", "refer to smaller values")

    def _take_over(self, node: Node, named: Node) -> None:
        """A value that is one reference keeps the type of what it names, and where its paths start."""
        node.value = named.value
        node.plain = named.plain
        node.origin = node.origin._replace(folder=named.origin.folder)
        for _, scalar in node.scalars():
            self._resolved[id(scalar)] = scalar

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            raise _Unresolvable("it expands without bound", "refer to smaller values")

    def _as_text(self, name: str | None, user: Node) -> str:
        """`name` is None for the escape."""
        value = "${" if name is None else self._look_up(name, user).value
        self._count(len(value))
        if not isinstance(value, str):
            raise _Unresolvable(f"${{{name}}} is a list or mapping, and cannot be part of a text", "name one value")
        return value

    def _look_up(self, name: str, user: Node) -> Node:
        if name == "$":
            return Node("$", user.origin, plain=False)
        if self._is_known_only_in_the_job(name):
            return Node(placeholders.mark(name), user.origin, plain=False)
        if name.startswith("env:"):
            return self._from_environment(name.removeprefix("env:"), user)
        return self._from_document(name)

    def _is_known_only_in_the_job(self, name: str) -> bool:
        service = placeholders.SERVICE_FIELD.fullmatch(name)
        if service and self._findings.root.find("services", service[1]):
            return True
        return name in placeholders.RUN_FIELDS

    def _from_document(self, name: str) -> Node:
        path = tuple(name.split("."))
        target = self._findings.root
        for depth, key in enumerate(path):
            self.resolve(path[:depth], target)
            child = target.child(key)
            if child is None:
                raise self._names_nothing(name)
            target = child
        for below, scalar in target.scalars(path):
            self.resolve(below, scalar)
        if self._findings.has_problem(*path):
            raise _AlreadyReported
        self._copy_variable_uses(path)
        return target

    def _names_nothing(self, name: str) -> _Unresolvable:
        known = [dotted(path) for path, _ in self._findings.root.scalars()]
        escapes = f"for a variable, write ${{env:{name}}}; for a literal, $${{{name}}}"
        remedy = suggest(name, [*known, *placeholders.RUN_FIELDS], otherwise=escapes)
        return _Unresolvable(f"${{{name}}} names nothing", remedy)

    def _copy_variable_uses(self, source: KeyPath) -> None:
        """The key that is being resolved uses the variables of the key that it names."""
        uses = self._findings.variable_uses
        for use in list(uses):
            if use.path[: len(source)] == source:
                uses.append(use._replace(path=(*self._under_way[-1], *use.path[len(source) :])))

    def _from_environment(self, reference: str, user: Node) -> Node:
        name, comma, default = reference.partition(",")
        if name not in os.environ:
            if comma:
                return Node(default.strip(), user.origin)
            raise _Unresolvable(f"the variable {name} is not set", f"export {name} before submitting")
        value = os.environ[name]
        path = self._under_way[-1]
        if self._is_secret(name, value, path):
            return Node(self._secrets.require(name, value), user.origin, plain=False)
        if value:
            self._findings.variable_uses.append(VariableUse(path, name, value))
        return Node(value, user.origin)

    def _is_secret(self, name: str, value: str, path: KeyPath) -> bool:
        if self._secrets.is_secret_variable(name):
            return True
        if not is_passed_on(path):
            return False
        is_under_secret_key = credentials.is_secret(str(path[-1]), value, is_variable=False)
        return is_under_secret_key or credentials.is_secret(name, value, is_variable=True)
