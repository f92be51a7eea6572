"""${key.path}, ${env:NAME} and ${run.dir}. `$${` is a literal `${`."""

import os

from jobctl.core.errors import suggest
from jobctl.core.limits import MOST_LEVELS
from jobctl.core.store import placeholders
from jobctl.login.config import credentials
from jobctl.login.config.document import KeyPath, Node, Origin
from jobctl.login.config.findings import Findings, Reference, dotted
from jobctl.login.config.secrets import Secrets, is_passed_on

_MOST_CHARACTERS = 1_000_000  # that all the references of a file give
_FILLED_IN_THE_JOB = ("env", "args", "training", "deepspeed")


class _Unresolvable(Exception):
    """Its arguments are the cause and the remedy, or nothing if those were reported already."""


def interpolate(findings: Findings, secrets: Secrets) -> None:
    resolver = _Resolver(findings, secrets)
    for path, node in findings.root.scalars():
        if path == ("local_dir",) or ("setup" in path[-2:] and path[0] in ("setup", "gpu_types")):  # the job expands
            node.value = str(node.value).replace("${env:", "${")
        else:
            resolver.resolve(path, node)
    for path, node in findings.root.scalars():
        late = placeholders.marked_names(str(node.value))
        if late and path[0] not in _FILLED_IN_THE_JOB and "env" not in path:
            cause = f"{dotted(path)} cannot use ${{{late[0]}}}, which is filled in only inside the job"
            findings.add(path, cause, "use it under env, args or training")
            node.value, node.plain = "", True


class _Resolver:
    def __init__(self, findings: Findings, secrets: Secrets) -> None:
        self._findings, self._secrets = findings, secrets
        self._done: dict[int, Node] = {}  # holds each node, so that its id is not reused
        self._under_way: list[KeyPath] = []
        self._characters = 0

    def resolve(self, path: KeyPath, node: Node) -> None:
        if not isinstance(node.value, str) or "${" not in node.value or id(node) in self._done:
            return
        if self._characters > _MOST_CHARACTERS:  # which has been reported
            node.value, node.plain = "", True
            self._findings.spoiled.append(path)
            return
        if path in self._under_way:
            circle = " → ".join(map(dotted, [*self._under_way[self._under_way.index(path) :], path]))
            raise _Unresolvable(f"these refer to each other: {circle}", "give one of them a value")
        if len(self._under_way) >= MOST_LEVELS:
            raise _Unresolvable(f"its references go over {MOST_LEVELS} levels deep", "refer to the value itself")
        self._under_way.append(path)
        try:
            self._substitute(node, node.value)
        except _Unresolvable as failure:
            if failure.args:
                self._findings.add(path, f"{dotted(path)}: {failure.args[0]}", failure.args[1])
            self._findings.spoiled.append(path)
            node.value, node.plain = "", True
        self._under_way.pop()
        self._done[id(node)] = node

    def _substitute(self, node: Node, text: str) -> None:
        if "${" in placeholders.REFERENCE.sub(" ", text):
            raise _Unresolvable("a ${ is never closed", "close it with }, or write $${ for a literal ${")
        whole = placeholders.REFERENCE.fullmatch(text)
        if whole and whole[1] is not None:  # keeps the type of what it names, and where its paths start
            found = self._look_up(whole[1], node).copy()
            node.value, node.plain = found.value, found.plain
            node.origin = Origin(node.origin.where, found.origin.folder, node.origin.file)
            self._done |= {id(each): each for _, each in node.scalars()}
        else:
            node.value = placeholders.REFERENCE.sub(lambda found: self._as_text(found[1], node), text)
        scalars = node.scalars()
        self._characters += sum(len(each.value) + 10 for _, each in scalars)
        if self._characters > _MOST_CHARACTERS or any(len(path) > MOST_LEVELS for path, _ in scalars):
            raise _Unresolvable("it expands without bound", "refer to smaller values")

    def _as_text(self, name: str | None, user: Node) -> str:
        value = "${" if name is None else self._look_up(name, user).value
        self._characters += len(value)
        if self._characters > _MOST_CHARACTERS:
            raise _Unresolvable("it expands without bound", "refer to smaller values")
        if not isinstance(value, str):
            raise _Unresolvable(f"${{{name}}} is a list or mapping, and cannot be part of a text", "name one value")
        return value

    def _look_up(self, name: str, user: Node) -> Node:
        if name == "$":
            return Node("$", user.origin, plain=False)
        service = placeholders.SERVICE_FIELD.fullmatch(name)
        if name in placeholders.RUN_FIELDS or (service and self._findings.root.find("services", service[1])):
            return Node(placeholders.mark(name), user.origin, plain=False)
        if name.startswith("env:"):
            return self._from_environment(name.removeprefix("env:"), user)
        path = tuple(name.split("."))
        target = self._findings.root
        for depth, key in enumerate(path):
            self.resolve(path[:depth], target)
            if (child := target.child(key)) is None:
                known = [dotted(each) for each, _ in self._findings.root.scalars()]
                hint = suggest(name, [*known, *placeholders.RUN_FIELDS])
                other = f"for a variable, write ${{env:{name}}}; for a literal, $${{{name}}}"
                raise _Unresolvable(f"${{{name}}} names nothing", hint if hint.endswith("?") else other)
            target = child
        for below, scalar in target.scalars(path):
            self.resolve(below, scalar)
        if self._findings.spoils(*path):
            raise _Unresolvable
        for each in [each for each in self._findings.references if each.path[: len(path)] == path]:
            self._findings.references.append(each._replace(path=(*self._under_way[-1], *each.path[len(path) :])))
        return target

    def _from_environment(self, reference: str, user: Node) -> Node:
        name, comma, default = reference.partition(",")
        if name not in os.environ:
            if comma:
                return Node(default.strip(), user.origin)
            raise _Unresolvable(f"the variable {name} is not set", f"export {name} before submitting")
        value, path = os.environ[name], self._under_way[-1]
        seems_secret = credentials.is_secret(name, value, is_variable=True)
        is_under_secret_key = bool(path) and credentials.is_secret(str(path[-1]), value, is_variable=False)
        if (is_passed_on(path) and (seems_secret or is_under_secret_key)) or self._secrets.is_secret_variable(name):
            return Node(self._secrets.require(name, value), user.origin, plain=False)
        if value:
            self._findings.references.append(Reference(path, name, value))
        return Node(value, user.origin)
