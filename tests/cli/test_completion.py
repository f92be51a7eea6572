import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from jobctl.api import completion
from jobctl.core.store.run import current_user


def home():
    return Path(os.environ["JOBCTL_HOME"])


def record(id_, name, kind=None, user=None):
    path = home() / f"runs/{id_}/run.json"
    fields = {"name": name, "user": user or current_user()}
    if kind:
        path = home() / f"groups/{id_}/group.json"
        fields["kind"] = kind
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(fields))


@pytest.fixture
def named():
    record("m01", "llama-sft")
    record("m02", "llama-search", "sweep")
    record("m03", "line", "pipeline")
    record("m04", "llama $(touch x), *\n")
    record("m05", "llama-theirs", user="colleague")


def test_names_and_ids_of_runs_sweeps_and_pipelines_are_offered_own_and_newest_first(named):
    assert list(completion.complete("")) == ["line", "llama-search", "llama-sft", "m04", "m03", "m02", "m01"]
    assert list(completion.complete("ll").items()) == [
        ("llama-search", "sweep m02"),
        ("llama-sft", "run m01"),
        ("llama-theirs", "run m05"),
    ]


def test_among_10000_runs_only_a_new_record_is_opened(monkeypatch):
    for number in range(10_000):
        record(f"m{number:05}", f"run-{number}")
    monkeypatch.setattr(completion, "_PATIENCE_S", 600)
    offered = completion.complete("m")
    assert len(offered) < 30
    assert {"m00000", "m09999"} <= set(offered)  # or the shell would insert m099
    record("n1", "run-new")
    shutil.rmtree(home() / "runs/m09999")
    opened = []

    def noting_open(path):
        opened.append(path)
        return open(path)

    monkeypatch.setattr(completion, "open", noting_open, raising=False)
    assert list(completion.complete("run-"))[:2] == ["run-new", "run-9998"]
    assert opened == [str(home() / "runs/n1/run.json")]


SHELLS = {
    "bash": """eval "$(_JOBCTL_COMPLETE=bash_source jobctl)"
        COMP_WORDS=(jobctl watch llama-s) COMP_CWORD=2; _jobctl_completion jobctl; printf '%s\\n' "${COMPREPLY[@]}" """,
    "zsh": """compdef() { :; }; _describe() { print -l ${${(P)3}%%:*}; }
        eval "$(_JOBCTL_COMPLETE=zsh_source jobctl)"
        words=(jobctl logs llama-s) CURRENT=3; _jobctl_completion""",
    "fish": "_JOBCTL_COMPLETE=fish_source jobctl | source; complete -C 'jobctl report llama-s' | cut -f1",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_the_shells_own_script_completes_a_name(named, shell, tmp_path, monkeypatch):
    if not shutil.which(shell):
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            pytest.skip(f"{shell} is missing, and installing it needs root on Debian")
        subprocess.run(
            f"apt-get update -q && apt-get install -yq --no-install-recommends {shell}", shell=True, check=True
        )
    monkeypatch.setenv("HOME", str(tmp_path))
    offered = subprocess.check_output([shell, "-c", SHELLS[shell]], text=True)
    assert sorted(offered.split()) == ["llama-search", "llama-sft"]


@pytest.mark.parametrize("words", ["submit exp", "show ./run", "show --cluster missing x"])
def test_where_no_run_fits_the_shell_offers_files(named, words, monkeypatch, tmp_path):
    monkeypatch.delenv("JOBCTL_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    asked = {
        "_JOBCTL_COMPLETE": "bash_complete",
        "COMP_WORDS": f"jobctl {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert subprocess.check_output(["jobctl"], env=os.environ | asked, text=True).startswith("file,")
