"""The job's copy of the project: made before the first ranks start, and delivered when the work has ended."""

import os
import threading
import time
from collections.abc import Callable

from jobctl.core.project import copies, unpacking
from jobctl.core.project.linking import Linker
from jobctl.core.store.jobs import Submission
from jobctl.core.store.run import Run
from jobctl.core.store.spec import JobSpec

_LINK_EVERY_S = 0.5
_IDLE_FACTOR = 100  # so that a large project is no burden on a shared file system


class ProjectCopy:
    """Training keeps one copy through all its jobs, so that a script finds its files as it left them."""

    def __init__(self, run: Run, spec: JobSpec, job: Submission, say: Callable[[str], None]) -> None:
        self._run = run
        self._spec = spec
        self._launch = job.launch
        self._say = say
        if job.step is None:
            self._owner = copies.owner_of_launch(job.launch)
        else:
            self._owner = job.key
        self._linker: Linker | None = None
        self._path: str | None = None
        self._lock = threading.Lock()

    def path(self) -> str | None:
        """The copy's folder, which is made at the first call. None if the job reads nothing from the project."""
        spec = self._spec
        if spec.mode == "debug":
            return spec.code.root
        if self._path is None and spec.reads_project:
            self._open()
        return self._path

    def deliver(self) -> None:
        if not self._spec.reads_project:
            return
        with self._lock:
            self._linker = None
            self._path = None
            self._deliver(self._owner)

    def _deliver(self, owner: str) -> None:
        from jobctl.core.project import delivery  # slow to import

        for note in delivery.deliver(self._run, owner):
            self._say(f"warning: {note}")

    def _open(self) -> None:
        run = self._run
        spec = self._spec
        copy = copies.read(run, self._owner)
        if copy and (copy.is_closing or not os.path.isdir(copy.path)):
            self.deliver()
            copy = None
        for earlier_launch in range(1, self._launch):
            earlier_owner = copies.owner_of_launch(earlier_launch)
            if earlier_owner in copies.owners(run):
                self._deliver(earlier_owner)
        if copy is None:
            taken_at = spec.code.taken_at or run.read_launch(self._launch)["at"]
            copy = unpacking.make(run, spec, self._owner, taken_at)
        self._linker = Linker(run, spec.code, copy)
        self._path = copy.path
        self._linker.link()
        threading.Thread(target=self._keep_linking, daemon=True).start()

    def _keep_linking(self) -> None:
        pause_s = _LINK_EVERY_S
        while True:
            time.sleep(pause_s)
            began = time.monotonic()
            with self._lock:
                if self._linker is None:
                    return
                self._linker.link()
            pause_s = max(_LINK_EVERY_S, _IDLE_FACTOR * (time.monotonic() - began))
