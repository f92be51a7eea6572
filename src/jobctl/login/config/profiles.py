"""Finding and reading a cluster profile."""

import os
import re
from pathlib import Path

from jobctl.core.errors import InputError, Problem, refuse, suggest
from jobctl.core.store.homes import config_dir
from jobctl.login.config import compose
from jobctl.login.config.credentials import literal_assignments
from jobctl.login.config.document import Node, Origin
from jobctl.login.config.findings import Findings
from jobctl.login.config.interpolation import interpolate
from jobctl.login.config.secrets import Secrets

SUFFIXES = (".yaml", ".yml")


def locate(reference: str, origin: Origin, project: Path) -> Path:
    """A path, or a name in a `clusters` folder at or above the experiment, or in the user's config folder."""
    if "/" in reference or reference.endswith(SUFFIXES):
        return compose.absolute(reference, origin.folder)
    known = _known(project)
    if reference in known:
        return known[reference]
    places = f"write clusters/{reference}.yaml in the project or in {config_dir()}"
    remedy = suggest(reference, known) if known else places
    raise InputError(Problem(origin.where, f"there is no cluster profile {reference!r}", remedy))


def _known(project: Path) -> dict[str, Path]:
    """By name: those in a `clusters` folder at or above the project, and in the user's config folder."""
    above = dict.fromkeys([project, *project.parents, Path.cwd()])
    folders = [
        *(folder / name for folder in above for name in ("clusters", ".jobctl/clusters")),
        config_dir() / "clusters",
    ]
    found: dict[str, Path] = {}
    for folder in reversed(folders):
        if os.access(folder, os.R_OK) and folder.is_dir():
            found |= {path.stem: path for path in folder.iterdir() if path.suffix in SUFFIXES}
    return found


def only_one(project: Path) -> str | None:
    """For a command that has no experiment to name the profile."""
    known = _known(project)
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
    for key in ("home", "scratch", "template", "venv", "uv", "python", "supervisor_python", "conda", "container.image"):
        node = findings.root.find(*key.split("."))
        if node and node.text and _is_path(key, node.text):
            node.value = str(compose.absolute(os.path.expandvars(node.text), node.origin.folder))
    for where, line in findings.root.scalars():
        if "setup" in where[-2:]:
            _refuse_secrets(findings, where, line)
    return findings


def _is_path(key: str, text: str) -> bool:
    if key == "container.image":  # else it is a name in a registry
        return text.startswith(("/", ".", "~", "$")) or ("://" not in text and text.endswith((".sif", ".sqsh")))
    return "/" in text or key not in ("python", "supervisor_python", "conda")


def home_of(reference: str) -> str | None:
    home = read(Path(path_of(reference)), "--cluster", [], Secrets()).root.child("home")
    return home.text if home else None


def about_host(path: Path, named_at: str) -> dict[str, str]:
    """`host` and its kin alone, since the rest may name variables that only the cluster has."""
    root = compose.read_with_bases(path, [], Secrets(), named_at)
    own = Node(
        {str(key): node for key, node in root.children() if key in ("host", "host_dir", "host_jobctl")}, root.origin
    )
    findings = Findings(own, [], [])
    interpolate(findings, Secrets())
    if (
        (host := own.child("host"))
        and host.text
        and (host.text.startswith("-") or not re.fullmatch(r"[\w.@-]+", host.text))
    ):
        findings.add(
            ("host",),
            f"host cannot be {host.text!r}",
            "write a name or user@name; a port and a key go in ~/.ssh/config",
        )
    findings.raise_if_any()
    return {str(key): node.text for key, node in own.children() if node.text}


def _refuse_secrets(findings: Findings, path: tuple[str | int, ...], line: Node) -> None:
    for name, _ in literal_assignments(str(line.value)):
        cause = f"this setup line would write the value of {name} into the batch script"
        findings.add(path, cause, f"export {name} in your own shell instead; the job inherits it")
