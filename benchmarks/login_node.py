"""`submit` and `status --json` against bare submitit, as whole processes, on the test cluster."""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import JOBCTL, REPOSITORY, Sandbox, measure, verdict, workplace

ROUNDS = 21
MOST_MB = 100
# Both sides' jobs are held, so that they take no CPU from the measurement.
SUBMITIT_SUBMIT = """
import submitit, time
executor = submitit.SlurmExecutor("submitit-logs")
executor.update_parameters(job_name="benchmark", gres="gpu:2", time=10, additional_parameters={"hold": True})
print(executor.submit(time.sleep, 600).job_id)
"""
SUBMITIT_STATE = "import submitit, sys; assert submitit.SlurmJob('submitit-logs', sys.argv[1]).state == 'RUNNING'"


def imports_torch(command: list[str]) -> bool:
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    report = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    return "torch" in {line.rpartition("|")[2].strip() for line in report.splitlines()}


def compare(name: str, ours: list[str], theirs: list[str], target: float) -> bool:
    pairs = [(measure(ours), measure(theirs)) for _ in range(ROUNDS)]
    ours_s, theirs_s = (statistics.median(pair[side].wall_s for pair in pairs) for side in (0, 1))
    peak_mb, torch = max(pair[0].peak_mb for pair in pairs), imports_torch(ours)
    met = ours_s <= target * theirs_s and peak_mb < MOST_MB and not torch
    print(
        f"{name}: jobctl {1000 * ours_s:.0f} ms, submitit {1000 * theirs_s:.0f} ms, ratio {ours_s / theirs_s:.2f} "
        f"(target {target}); peak {peak_mb:.0f} MB; imports torch: {torch}; {verdict(met)}"
    )
    return met


def main() -> bool:
    compileall.compile_dir(REPOSITORY / "src", quiet=1)  # as pip does, and has done for submitit
    with Sandbox.started() as slurm, workplace() as project:
        shutil.copytree(REPOSITORY / "jobs", project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tiny-model"))
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "start"]):
            subprocess.run(["git", *step], check=True)
        Path(".git/info/exclude").write_text("submitit-logs\n")
        Path("sleep.sh").write_text("sleep 600\n")
        with Path("demo.yaml").open("a") as experiment:
            experiment.write("# an uncommitted change\n")
        bare_submit = [sys.executable, "-c", SUBMITIT_SUBMIT]
        queued_before = set(slurm("squeue", "-h", "-o", "%i").split())
        try:
            sleeper = [JOBCTL, "submit", "script.yaml", "script=sleep.sh", "recovery.hang_timeout=off", "--json"]
            run_id = json.loads(subprocess.check_output(sleeper))["runs"][0]["id"]
            job_id = subprocess.check_output(bare_submit, text=True).strip()
            slurm("scontrol", "release", job_id)
            time.sleep(10)
            bare_state = [sys.executable, "-c", SUBMITIT_STATE, job_id]
            met = compare("status --json", [JOBCTL, "status", run_id, "--json"], bare_state, 0.7)
            submit = [JOBCTL, "submit", "demo.yaml", "model.name=lab/model", "resources.sbatch.hold=true"]
            for backend in ("sbatch", "submitit"):
                met &= compare(f"submit, through {backend}", [*submit, f"backend={backend}"], bare_submit, 2)
            return met
        finally:
            ours = sorted(set(slurm("squeue", "-h", "-o", "%i").split()) - queued_before)
            slurm("scancel", *ours)
            for job_id in ours:
                slurm.await_end(job_id)


if __name__ == "__main__":
    sys.exit(not main())
