"""Training inside the caller's own allocation."""

import os
import time
from collections.abc import Callable, Sequence

from jobctl.api.locating import Reference, homes_to_search
from jobctl.api.submit import equivalent_command
from jobctl.api.wait import with_final_accounting
from jobctl.core.reconcile.observe import observe_one
from jobctl.core.store import attempts
from jobctl.login.config.load import load
from jobctl.login.report import details
from jobctl.login.report.details import RunDetails
from jobctl.login.report.logs import LogText, Reader, Selection
from jobctl.login.submit import own_allocation, start
from jobctl.login.submit.prepare import prepare


def run(
    file: Reference,
    overrides: Sequence[str] = (),
    *,
    cluster: str | None = None,
    check: bool = True,
    on_output: Callable[[LogText], None] | None = None,
    command: Sequence[str] | None = None,
) -> RunDetails:
    """Trains inside the current allocation, from the main thread. It does not wait for evaluation jobs."""

    emit = on_output or (lambda _: None)
    here = own_allocation.find_allocation()
    origin = own_allocation.origin_of(here, os.fspath(file))
    found = own_allocation.earlier_run(homes_to_search(cluster), here, origin)
    if found is None:
        prepared = prepare(
            load(os.fspath(file), overrides, cluster), check=check, force=True, room=own_allocation.room_of(here)
        )
        found = start.create(
            prepared, command or equivalent_command("run", file, overrides, cluster=cluster, no_check=not check), origin
        )
        own_allocation.claim(found, here)
        secrets, notes = prepared.loaded.secrets.needed, prepared.notes
    else:
        secrets, notes = (
            own_allocation.written_secrets(os.fspath(file), overrides, cluster),
            ["the script was requeued, so its run goes on"],
        )
    for note in [f"run {found.id} in {found.dir}", *notes]:
        emit(LogText(f"jobctl: {note}\n", from_supervisor=True))
    if attempts.read_outcome(found, found.last_launch()) is None and found.last_launch() == 1:
        reader = Reader(found, Selection(), last_lines=0)
        with own_allocation.supervised(found, here, secrets) as supervisor:
            running = True
            while running:
                time.sleep(0.2)
                running = supervisor.poll() is None
                for text in reader.read():
                    emit(text)
    return details.of(with_final_accounting(observe_one(found)))
