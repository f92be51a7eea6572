"""NFS is slow to show a new name, and any shared file system fails for moments."""

import errno
import os
from pathlib import Path

import nfs
import pytest
from project import until

import jobctl
from jobctl.core.store import files


def test_wait_sees_an_outcome_that_it_had_found_missing(project, monkeypatch):
    project.script(
        "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.1)", "stages: {a: {}, b: {after: a}}"
    )
    jobctl.submit("exp.yaml", local=True)
    nfs.remember_missing_names(monkeypatch, project.home)
    until(lambda: jobctl.show("exp-a").state == "running")
    (project.dir / "go").touch()
    stages = jobctl.wait_all("exp", timeout_s=30)
    assert [stage.state for stage in stages] == ["completed", "completed"]
    assert [len(jobctl.show(stage.id).allocations) for stage in stages] == [1, 1]


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.EACCES])
def test_a_job_waits_for_a_folder_that_cannot_be_read_for_a_moment(tmp_path, monkeypatch, code):
    folder = tmp_path / "requests"
    folder.mkdir()
    (folder / "cancel-1").touch()
    monkeypatch.setenv("JOBCTL_RUN_DIR", str(tmp_path))
    real = os.listdir
    failures = [OSError(code, os.strerror(code), str(tmp_path))] * 3

    def failing_at_first(folder):
        if failures:
            raise failures.pop()
        return real(folder)

    monkeypatch.setattr(os, "listdir", failing_at_first)
    assert files.names_in(folder) == ["cancel-1"]


@pytest.mark.parametrize(
    ("error", "causes"),
    [
        ("OSError(116, 'Stale file handle')", ["file_system", None]),
        ("type('HfHubHTTPError', (OSError,), {})('429 Too Many Requests for url')", ["hub_busy", None]),
    ],
)
def test_a_passing_fault_of_the_program_is_retried_after_a_pause(project, error, causes):
    project.script(f"import os\nif os.environ['JOBCTL_ATTEMPT'] == '1':\n    raise {error}")
    run = project.finish(project.submit(local=True))
    assert [each.cause for each in run.attempts] == causes
    first, second = (files.read_json(Path(run.dir, f"attempts/{n}/attempt.json")) for n in (1, 2))
    assert second["started_at"] - first["ended_at"] >= 5


def test_nccls_duplicate_gpu_is_the_users_fault_and_is_not_retried(project):
    words = "NCCL error in: NCCLUtils.cpp\\nncclInvalidUsage: invalid usage.\\n"
    words += "Last error:\\nDuplicate GPU detected : rank 0 and rank 1"
    project.script(f"raise type('DistBackendError', (RuntimeError,), {{}})('{words}')")
    assert [each.cause for each in project.finish(project.submit(local=True), "failed").attempts] == ["gpu_assignment"]
