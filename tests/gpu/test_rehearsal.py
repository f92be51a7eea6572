"""`make test-gpu` on CPUs, which also tests what a GPU gets by default: bf16, and the real CPUAdam."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_gpu_checks_pass_on_cpus(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    results = tmp_path / "results.json"
    command = [sys.executable, Path(__file__).with_name("check.py"), "--rehearse", "--limit-s=1700"]
    done = subprocess.run([*command, "--output", results], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(results.read_text())
    assert report["ok"]
    assert report["is_rehearsal"]
    assert report["cases"]["zero3_offload"]["optimizers"][-1] == "DeepSpeedCPUAdam"
