"""Finished runs, made from the record of a real one."""

import os
import shutil
from datetime import datetime

from project import REPOSITORY

from jobctl.core.store import files, jobs

STORED = REPOSITORY / "tests/core/store/format-1/my3687rjuwl"
HOUR = 3600
TRES = "billing=6,cpu=2,gres/gpu:a100=2,gres/gpu=2"


def at(text):
    return datetime.fromisoformat(text).timestamp()


class Record:
    """A finished run with the launch of a real one, and whatever jobs a test gives it. Times are hours from `zero`."""

    def __init__(self, home, id_, zero="2026-01-10T00:00", state="completed", cause=None, **identity):
        self.dir = home / "runs" / id_
        self.zero = at(zero)
        self.write("run.json", "run.json", id=id_, **identity)
        self.launch(1, state, cause)

    def write(self, name, like, /, **changes):
        files.write_json(self.dir / name, files.read_json(STORED / like) | changes)

    def launch(self, number, state="completed", cause=None, price=None, gpu_type=None):
        shutil.copytree(STORED / "launches/1", self.dir / f"launches/{number}", dirs_exist_ok=True)
        spec = files.read_json(STORED / "launches/1/spec.json")
        shapes = {kind: spec[kind] | {"price": price, "gpu_type": gpu_type} for kind in ("train", "eval")}
        self.write(f"launches/{number}/spec.json", "launches/1/spec.json", **shapes)
        self.write(f"launches/{number}/outcome.json", "launches/1/outcome.json", state=state, diagnosis=why(cause))
        return self

    def job(self, key, *clocks, launch=1, **row):
        """Each stay is (start, end, state), on two GPUs."""
        step = jobs.step_of(key)
        own = {"key": key, "name": f"{self.dir.name}.{key}", "job_id": f"25_{key}", "step": step, "launch": launch}
        self.write(f"jobs/{key}.json", "jobs/train-1.json", **own, submitted_at=self.zero + clocks[0][0] * HOUR)
        (real,) = files.read_json(STORED / "jobs/train-1.final.json")["rows"]
        rows = [
            real
            | {"started_at": self.zero + start * HOUR, "ended_at": self.zero + end * HOUR, "state": state}
            | {"elapsed_s": (end - start) * HOUR, "tres": TRES}
            | row
            for start, end, state in clocks
        ]
        self.write(f"jobs/{key}.final.json", "jobs/train-1.final.json", rows=rows, state=clocks[-1][2])
        return self

    def trained(self, hours, **row):
        return self.job("train-1", (0, hours, "COMPLETED"), **row).attempt(1, 0, hours, [("training", 0, 0)])

    def attempt(self, number, start, end, timeline, state="completed", cause=None, **more):
        times = {"started_at": self.zero + start * HOUR, "ended_at": self.zero + end * HOUR}
        facts = {"number": number, "state": state, "diagnosis": why(cause)} | times | more
        self.write(f"attempts/{number}/attempt.json", "attempts/1/attempt.json", **facts)
        for phase, step, hour in timeline:
            event = {"phase": phase, "step": step, "at": self.zero + hour * HOUR}
            files.append_event(self.dir / f"attempts/{number}/timeline.jsonl", event)
        return self

    def age(self):
        for folder in ("jobs", "launches"):
            os.utime(self.dir / folder, (self.zero, self.zero))
        return self


def why(cause):
    if cause is None:
        return None
    return {"cause": cause, "summary": cause, "advice": ""}
