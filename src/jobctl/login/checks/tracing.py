"""Tracing a model in the job's Python, once for each config and each installation of the libraries."""

import hashlib
import json
import os
import pkgutil
import subprocess
from pathlib import Path

from jobctl.core.debug_log import passing_over
from jobctl.core.store import files, homes
from jobctl.core.store.files import Json
from jobctl.login.checks.job_python import JobPython, Unreadable
from jobctl.login.estimate import NoEstimate
from jobctl.login.estimate.traced import Request

_PATIENCE_S = 180  # a first import of torch from a shared file system can take minutes
_LIBRARIES = ("torch", "transformers")
# transformers takes GPU kernels from these wherever they are installed, and they cannot run on fake tensors.
_KERNELS = ("fla", "mamba_ssm", "causal_conv1d", "kernels", "xielu")
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_START = f"""
import sys
sys.path[:] = filter(None, sys.path)  # the current folder may have a module of any name
sys.modules.update(dict.fromkeys({_KERNELS}))
import json
program, request = json.load(sys.stdin)
exec(compile(program, "tracer.py", "exec"))
print("\\n" + json.dumps(answer(request)))
"""


class CachedTracer:
    def __init__(self, python: JobPython, home: Path, *, may_run: bool = True) -> None:
        """Without `may_run`, it answers only from the cache."""
        self._python = python
        self._home = home
        self._may_run = may_run
        self._answers: dict[str, Json | Unreadable] = {}  # so that a sweep waits for a failure once

    def __call__(self, request: Request) -> Json:
        program = (pkgutil.get_data("jobctl", "ranks/worker/tracer.py") or b"").decode()
        question = json.dumps([program, request._asdict()], sort_keys=True)
        if question not in self._answers:
            try:
                self._answers[question] = self._answer(question)
            except Unreadable as reason:
                self._answers[question] = reason
        answer = self._answers[question]
        if isinstance(answer, Unreadable):
            name = request.config["model_type"]
            raise NoEstimate(f"the architecture {name} has no formula, and was not traced: {answer}")
        return answer

    def _answer(self, question: str) -> Json:
        digest = hashlib.sha256(repr([question, self._installation()]).encode()).hexdigest()[:16]
        cache = self._home / "cache" / f"trace-{digest}.json"
        answer = files.read_mapping(cache)
        if answer:
            return answer
        if not self._may_run:
            raise Unreadable("that is one of the checks, which are off")
        answer = self._run(question)
        if answer.get("may_pass"):  # such as a package that is missing
            return answer
        with passing_over(OSError):
            homes.make(self._home)  # or else each plan before the first run would wait again
            files.write_json(cache, answer)
        return answer

    def _installation(self) -> list[tuple[str, int]]:
        stamps = []
        for library in _LIBRARIES:
            places = (Path(place, library) for place in self._python.search)
            folder = next(filter(os.path.isdir, places), None)  # bin/ has a command named transformers
            if folder:
                first_file = folder / "__init__.py"  # the folder's own time changes with its __pycache__
                stamped = first_file if first_file.exists() else folder
                stamps.append((str(stamped), stamped.stat().st_mtime_ns))
            elif not self._python.has(library):
                raise Unreadable(f"{self._python.executable} has no {library}")
        return stamps

    def _run(self, question: str) -> Json:
        argv, env = self._python.command()
        executable = self._python.executable
        try:
            done = subprocess.run(
                [*argv, "-c", _START],
                env=os.environ | env | _VARIABLES,
                input=question,
                capture_output=True,
                errors="replace",
                timeout=_PATIENCE_S,
            )
        except subprocess.TimeoutExpired:
            raise Unreadable(f"{executable} took more than {_PATIENCE_S} s") from None
        except OSError as error:
            raise Unreadable(f"{executable} does not run on this machine ({error.strerror})") from None
        if done.returncode == 0:
            with passing_over(ValueError, TypeError, IndexError):
                return dict(json.loads(done.stdout.splitlines()[-1]))
        last_line = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise Unreadable(f"{executable} failed on this machine ({last_line})")
