"""Finding and reading a cluster profile."""

import os
import re
from pathlib import Path

from jobctl.core.errors import InputError, Problem, refuse, suggest
from jobctl.core.store.homes import config_dir
from jobctl.login.config import compose
from jobctl.login.config.credentials import literal_assignments
from jobctl.login.config.document import KeyPath, Node, Origin
from jobctl.login.config.findings import Findings
from jobctl.login.config.interpolation import interpolate
from jobctl.login.config.secrets import Secrets

SUFFIXES = (".yaml", ".yml")
_ALWAYS_PATHS = ("home", "scratch", "template", "venv", "uv")
_PATHS_OR_NAMES = ("python", "supervisor_python", "conda")
_HOST_KEYS = ("host", "host_dir", "host_jobctl")


def locate(reference: str, origin: Origin, project: Path) -> Path:
    """A path, or a name in a `clusters` folder at or above the experiment, or in the user's config folder."""
    if "/" in reference or reference.endswith(SUFFIXES):
        return compose.absolute(reference, origin.folder)
    known = _profiles_by_name(project)
    if reference in known:
        return known[reference]
    remedy = f"write clusters/{reference}.yaml in the project or in {config_dir()}"
    if known:
        remedy = suggest(reference, known)
    raise InputError(Problem(origin.where, f"there is no cluster profile {reference!r}", remedy))


def _profiles_by_name(project: Path) -> dict[str, Path]:
    """The nearest to the project counts."""
    folders = []
    for above in dict.fromkeys([project, *project.parents, Path.cwd()]):
        folders += [above / "clusters", above / ".jobctl/clusters"]
    folders.append(config_dir() / "clusters")
    profiles: dict[str, Path] = {}
    for folder in reversed(folders):
        if os.access(folder, os.R_OK) and folder.is_dir():
            profiles |= {path.stem: path for path in folder.iterdir() if path.suffix in SUFFIXES}
    return profiles


def only_one(project: Path) -> str | None:
    """The name of the one profile that there is, for a command that has no experiment to name it."""
    known = _profiles_by_name(project)
    if len(known) > 1:
        raise refuse("there are several cluster profiles", f"add --cluster and one of: {', '.join(sorted(known))}")
    return next(iter(known), None)


def path_of(reference: str) -> str:
    return str(locate(reference, Origin("--cluster", Path.cwd()), Path.cwd()))


def read(path: Path, named_at: str, problems: list[Problem], secrets: Secrets) -> Findings:
    findings = Findings(compose.read_with_bases(path, problems, secrets, named_at), problems, [])
    interpolate(findings, secrets)
    secrets.share(findings.root)
    secrets.hide_in(findings.root)
    for key in (*_ALWAYS_PATHS, *_PATHS_OR_NAMES, "container.image"):
        node = findings.root.find(*key.split("."))
        if node and node.text and _is_path(key, node.text):
            node.value = str(compose.absolute(os.path.expandvars(node.text), node.origin.folder))
    for where, line in findings.root.scalars():
        if "setup" in where[-2:]:
            _refuse_secrets(findings, where, line)
    return findings


def _is_path(key: str, text: str) -> bool:
    if key in _ALWAYS_PATHS:
        return True
    if key in _PATHS_OR_NAMES:
        return "/" in text
    is_image_file = "://" not in text and text.endswith((".sif", ".sqsh"))
    return is_image_file or text.startswith(("/", ".", "~", "$"))


def home_of(reference: str) -> str | None:
    home = read(Path(path_of(reference)), "--cluster", [], Secrets()).root.child("home")
    return home.text if home else None


def keys_of(reference: str) -> set[str]:
    """The top-level keys that a profile has, without the cost of validating it."""
    return set(compose.read_with_bases(Path(path_of(reference)), [], Secrets()).entries)


def host_keys(path: Path) -> dict[str, str]:
    """`host` and its kin alone, since the rest may name variables that only the cluster has."""
    root = compose.read_with_bases(path, [], Secrets())
    about_host = Node({key: node for key, node in root.entries.items() if key in _HOST_KEYS}, root.origin)
    findings = Findings(about_host, [], [])
    interpolate(findings, Secrets())
    values = {key: node.text for key, node in about_host.entries.items() if node.text}
    host = values.get("host")
    if host and not re.fullmatch(r"[\w.@][\w.@-]*", host):
        remedy = "write a name or user@name; a port and a key go in ~/.ssh/config"
        findings.add(("host",), f"host cannot be {host!r}", remedy)
    findings.raise_if_any()
    return values


def _refuse_secrets(findings: Findings, path: KeyPath, line: Node) -> None:
    for name, _ in literal_assignments(str(line.value)):
        cause = f"this setup line would write the value of {name} into the batch script"
        findings.add(path, cause, f"export {name} in your own shell instead; the job inherits it")
