import hashlib
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import jobctl
from jobctl.login.config.credentials import is_secret_name
from jobctl.login.submit.record import shell_line

HF_SHAPED = "hf_" + "a1B2" * 8 + "xy"


def code_of(project):
    (path,) = (project.home / "snapshots").glob("code-*")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_record_has_the_command_the_commit_the_diff_and_the_planned_script(project):
    project.script("print(1)", "data: {train: data.txt}")
    project.write(".gitignore", "ignored.txt")
    project.write("data.txt", "abc")
    project.git("init", "-q")
    project.git("add", ".")
    project.git("commit", "-qm", "first")
    project.write("main.py", "print(2)")
    for name in ("untracked.py", "ignored.txt"):
        project.write(name, "")

    planned = project.json("submit", "exp.yaml", "env.A=b c", "--local", "--dry-run")["runs"][0]
    assert not project.home.exists()
    project.cli("submit", "exp.yaml", "env.A=b c", "--local", "--wait")
    shown = project.json("show")
    launch = Path(shown["dir"], "launches/1")
    assert (shown["command"], shown["cwd"]) == ("jobctl submit exp.yaml 'env.A=b c' --local --wait", str(project.dir))
    assert (shown["git"]["commit"], shown["git"]["dirty"]) == (project.git("rev-parse", "HEAD"), True)
    assert "+print(2)" in (launch / "git.diff").read_text()
    assert ((launch / "train.sbatch").read_text(), shown["experiment"]) == (planned["script"], planned["experiment"])
    assert shown["data"][0]["sha256"] == hashlib.sha256(b"abc").hexdigest()
    assert shown["packages"]["pytest"] == pytest.__version__
    assert set(code_of(project)) == {".gitignore", "data.txt", "exp.yaml", "main.py", "untracked.py"}


def test_no_secret_is_written_anywhere_yet_each_reaches_the_job(project, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hush-exported")
    monkeypatch.setenv("LICENCE", "hush-declared")
    code = "import os, sys\nprint(*(text[::-1] for text in [os.environ['HF_TOKEN'], os.environ['A'], *sys.argv[1:]]))"
    project.script(code)
    project.write(".env", "DB_PASSWORD=old")
    project.git("init", "-q")
    project.git("add", ".")
    project.git("commit", "-qm", "first")
    project.write(".env", "DB_PASSWORD=hush-dotenv\nOTHER=hush-unnamed")
    project.write("notes.txt", f"hush-exported hush-dotenv {HF_SHAPED}")
    settings = """
        secrets: [LICENCE]
        env: {HF_TOKEN: hush-overridden, A: "x${env:LICENCE}", B: HF_SHAPED}
        args: [--api-key, hush-argument, "${env:WANDB_API_KEY}"]
    """
    project.script(code, settings.replace("HF_SHAPED", HF_SHAPED))

    project.cli("submit", "exp.yaml", "env.HF_TOKEN=hush-typed", "--local", "--wait")
    expected = ["hush-typed", "xhush-declared", "--api-key", "hush-argument", "hush-exported"]
    assert [word[::-1] for word in project.cli("logs").stdout.split()] == expected
    written = [file.read_bytes() for file in (project.home / "runs").rglob("*") if file.is_file()]
    printed = [project.cli(*command).stdout.encode() for command in (["show", "--json"], ["plan", "exp.yaml"])]
    for content in [*written, *printed, *code_of(project).values()]:
        assert b"hush" not in content
        assert HF_SHAPED.encode() not in content
    assert "'env.HF_TOKEN=${env:HF_TOKEN}'" in jobctl.show().command


@pytest.mark.parametrize("name", ["eos_token", "TOKENIZERS_PARALLELISM", "max_new_tokens", "HF_TOKEN_PATH", "sort_key"])
def test_ordinary_names_are_not_secrets(name):
    assert not is_secret_name(name)


def test_a_snapshot_past_its_limit_names_its_largest_files(project):
    project.script("", "code: {max_size_mb: 1}")
    project.write("weights/big.bin", "x" * 2_000_000)
    project.write("env/pyvenv.cfg", "x" * 3_000_000)
    assert "largest: weights/big.bin (2.0 MB)" in project.problems()[0]
    assert project.plan("code.exclude=weights", local=True).notes == []


def test_large_data_is_left_in_place_and_hashed_in_the_job(project):
    project.script("import os\nprint(os.environ['JOBCTL_DATA_TRAIN'])", "data: {train: big.bin}")
    big = project.write("big.bin", "x" * 10_000_000)
    details = project.finish(project.submit(local=True))
    assert details.data[0]["sha256"] == hashlib.sha256(big.read_bytes()).hexdigest()
    assert project.output(details) == f"{big}\n"
    assert "big.bin" not in code_of(project)


def test_a_module_comes_from_the_snapshot_and_a_deleted_checkout_is_no_matter(project, monkeypatch):
    project.write("src/pkg/__init__.py", "")
    project.write("src/pkg/train.py", "import os, sys\nprint('submitted', sys.argv[1:], os.path.exists('exp.yaml'))")
    project.write(
        "exp.yaml", "module: pkg.train\nargs: {lr: 2e-5, tag: 1.10, flag: true, off: false, out: '${run.id}'}"
    )
    monkeypatch.setenv("PYTHONPATH", str(project.dir / "src"))
    run = project.submit(local=True)
    project.finish(run)
    project.write("src/pkg/train.py", "print('edited')")
    project.finish(jobctl.resume(run.id)[0])
    os.chdir(project.home)
    shutil.rmtree(project.dir)
    project.finish(jobctl.resume(run.id)[0])
    line = f"submitted ['--lr', '2e-5', '--tag', '1.10', '--flag', '--out', '{run.id}'] True\n"
    assert project.output(run) == 3 * line


def test_the_recorded_command_is_one_line_that_bash_reads_back():
    words = ["printf", "%s|", "a b", "it's", "two\nlines\t'\\", "$x"]
    line = shell_line(words)
    assert "\n" not in line
    assert subprocess.check_output(["bash", "-c", line], text=True) == "".join(f"{word}|" for word in words[2:])
