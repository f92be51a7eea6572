"""Secrets never change a run, and private things stay private."""

import os
import stat
import zipfile
from pathlib import Path

import pytest

import jobctl

ECHO = "import os, sys\nprint(*(each[::-1] for each in [*sys.argv[1:], os.environ.get('HF_TOKEN', '-')]))"
REAL_KEYS = [f"sk-{letter * 20}{'7' * 20}" for letter in "ab"]


def echoed(project, run):
    return [word[::-1] for word in project.output(run).split()]


def stored_bytes(folder):
    found = b""
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        found += bytes(path) + (unzipped(path) if path.suffix == ".zip" else path.read_bytes())
    return found


def unzipped(file):
    with zipfile.ZipFile(file) as archive:
        inner = [unzipped(archive.open(name)) for name in archive.namelist() if name.endswith(".zip")]
        return b"".join([*inner, *map(archive.read, archive.namelist())])


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_sweep_over_a_models_token_runs_each_value_under_its_name(project):
    project.script(ECHO, "sweep: {grid: {args.initializer_token: [cat, dog, toy]}, max_parallel: 3}")
    runs = jobctl.submit("exp.yaml", local=True)
    jobctl.wait_all("exp")
    assert [(run.name, echoed(project, run)[1]) for run in runs] == [
        (f"exp-{each}", each) for each in ("cat", "dog", "toy")
    ]


def test_each_run_of_a_sweep_gets_its_own_key_and_none_is_written(project):
    project.script(ECHO, f"sweep: {{variants: [{{args.api_key: {REAL_KEYS[0]}}}, {{args.api_key: {REAL_KEYS[1]}}}]}}")
    runs = jobctl.submit("exp.yaml", ["sweep.grid.args.password=[pw-1, pw-2]"], local=True)
    jobctl.wait_all("exp")
    assert [echoed(project, run)[1:4:2] for run in runs] == [
        [word, key] for word in ("pw-1", "pw-2") for key in REAL_KEYS
    ]
    assert [run.name for run in runs[:2]] == ["exp-secret1-secret1", "exp-secret1-secret2"]
    assert not any(each.encode() in stored_bytes(project.home) for each in [*REAL_KEYS, "pw-1"])
    assert jobctl.submit("exp.yaml", ["sweep.grid.args.password=[pw-1, pw-2]"], local=True) == []


def test_each_stage_gets_its_own_secret_and_one_without_gets_the_shells(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "of-the-shell")
    project.script(ECHO, "stages: {a: {env: {HF_TOKEN: first}}, b: {after: a, env: {HF_TOKEN: second}}, c: {after: b}}")
    runs = jobctl.submit("exp.yaml", local=True)
    jobctl.wait_all("exp")
    assert [echoed(project, run) for run in runs] == [["first"], ["second"], ["of-the-shell"]]


def test_two_secrets_of_one_name_stay_apart(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "of-the-shell")
    project.script(ECHO, "env: {HF_TOKEN: written}\nargs: ['${env:HF_TOKEN}', --password, one, --password, two]")
    run = project.finish(project.submit(local=True))
    assert echoed(project, run) == ["of-the-shell", "--password", "one", "--password", "two", "written"]


def test_a_value_that_only_resembles_a_secret_alters_no_code_and_no_path(project, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "runs/first")
    project.write(".env.example", "API_KEY=changeme1\nSECRET=return_value")
    code = "import sys\nreturn_value = 'changeme1'\nprint('<|assistant|>', 'runs/first', return_value, *sys.argv[2::2])"
    project.script(code, 'args: {response_token: "<|assistant|>", out: runs/first}')
    run = project.finish(project.submit(local=True))
    monkeypatch.setenv("DB_PASSWORD", "another-by-now")
    project.finish(jobctl.resume(run.id)[0])
    assert project.output(run) == 2 * "<|assistant|> runs/first changeme1 <|assistant|> runs/first\n"


def test_a_file_with_a_token_is_left_out_and_still_read_and_a_script_with_one_is_refused(project):
    project.write("keys.py", f"KEY = '{REAL_KEYS[0]}'")
    project.script("import keys\nprint(len(keys.KEY))")
    run = project.submit(local=True)
    assert run.notes == ["keys.py holds a secret, so it is left out of the snapshot"]
    assert project.output(project.finish(run)) == "43\n"
    assert REAL_KEYS[0].encode() not in stored_bytes(project.home)
    project.write("main.py", f"KEY = '{REAL_KEYS[0]}'")
    assert "main.py holds a secret" in project.problems(local=True)[0]


def test_key_and_credential_files_are_left_out(project):
    project.script("")
    project.write("deploy.pem", "-----BEGIN OPENSSH PRIVATE KEY-----\nprivatemarker\n-----END OPENSSH PRIVATE KEY-----")
    for name in ("server.key", ".aws/config", "credentials.json", "id_rsa"):
        project.write(name, "privatemarker")
    project.finish(project.submit(local=True))
    assert b"privatemarker" not in stored_bytes(project.home)


@pytest.mark.parametrize("private", ["notes.txt", "rows.txt", "exp.yaml", "."])
def test_a_copy_is_never_more_readable_than_its_source(project, tmp_path, private):
    project.script("", "data: {train: rows.txt}\nenv: {A: in-exp.yaml}")
    for name in ("notes.txt", "rows.txt"):
        project.write(name, f"in-{name}")
    project.finish(project.submit(local=True))
    assert {mode_of(path) for path in (project.home / "snapshots").iterdir()} == {0o644}

    (project.dir / private).chmod(0o700)
    project.home.rename(tmp_path / "earlier")
    run = project.finish(project.submit(local=True))
    archive = jobctl.export(run.id, tmp_path / "out.zip").archive
    marker = f"in-{'notes.txt' if private == '.' else private}".encode()
    for path in [Path(archive), *filter(Path.is_file, project.home.rglob("*"))]:
        if marker in (unzipped(path) if path.suffix == ".zip" else path.read_bytes()):
            assert mode_of(path) == 0o600, path
    assert mode_of(archive) == 0o600


@pytest.mark.full
def test_what_quotes_private_data_is_private_too(project, tiny_model):
    project.sft(tiny_model, "training: {max_steps: 2}\nevaluation: {metrics: [exact_match], samples: 2}")
    project.write("rows.jsonl", "\n".join(['{"prompt": "privatemarker", "completion": "a"}'] * 8)).chmod(0o600)
    run = project.finish(project.submit("data.train=rows.jsonl", "data.eval=rows.jsonl", local=True))
    project.finish(jobctl.generate(run.id, "rows.jsonl", ["generation.max_new_tokens=2"], local=True)[0])
    quoting = [path for path in project.home.rglob("*") if path.is_file() and b"privatemarker" in path.read_bytes()]
    assert len(quoting) > 3
    for path in quoting:
        assert any(not mode_of(each) & 0o077 for each in [path, *path.parents] if each.is_relative_to(project.home)), (
            path
        )


LEAKS = """
    env:
      OPENAI: ${env:OPENAI_KEY}
      PLAIN: a-${env:ANY_NAME}
      SHORT: ${env:SHORT}
      DATABASE_URL: postgres://me:hush-url@db.invalid/x
      HEADER: "Authorization: Bearer hush-bearer"
      CLONE: https://hush-user-is-the-token@git.invalid/x
    args: [--endpoint, "https://api.invalid/v1?q=1&api_key=hush-query", --lr, "${env:SHORT}"]
    notify:
      command: >-
        true curl -u me:hush-curl https://hooks.slack.com/services/T0/B0/hush-slack -H 'X-Api-Key: hush-header-123';
        SMTP_PASSWORD=hush-assigned true https://chat.invalid/hush-path --token hush-flag-1
"""


def test_what_is_shared_has_references_and_masks_and_can_be_rerun(project, tmp_path, monkeypatch):
    for name, value in {"OPENAI_KEY": "hush-openai", "ANY_NAME": "hush-any", "SHORT": "hush"}.items():
        monkeypatch.setenv(name, value)
    project.script("import os, sys\nprint(os.environ['PLAIN'], os.environ['DATABASE_URL'], sys.argv[-1])", LEAKS)
    run = project.finish(project.submit("env.PROXY=http://me:hush-typed@proxy.invalid", local=True))
    done = jobctl.export(run.id, tmp_path / "out.zip")
    for shared in (
        unzipped(done.archive).decode(errors="replace"),
        Path(done.model_card).read_text(),
        jobctl.html_report(run.id).html,
    ):
        assert [line for line in shared.splitlines() if "hush" in line] == []
        assert "a-${env:ANY_NAME}" in shared and "db.invalid" in shared

    with pytest.raises(jobctl.InputError, match="export JOBCTL_SECRET_") as caught:
        jobctl.rerun(done.archive, local=True)
    for problem in caught.value.problems:
        monkeypatch.setenv(problem.remedy.split()[1], "mine")
    again = project.finish(jobctl.rerun(done.archive, local=True)[0])
    assert project.output(again) == "a-hush-any postgres://me:mine@db.invalid/x hush\n"


@pytest.mark.parametrize("args", ["{api_key: '${env:PLAIN}'}", "[--api-key, '${env:PLAIN}']"])
def test_a_variable_of_any_name_is_a_secret_where_it_is_given_as_one(project, monkeypatch, args):
    monkeypatch.setenv("PLAIN", "the-right-one")
    project.script("import sys\nsys.exit(sys.argv[-1] != 'the-right' + '-one')", f"args: {args}")
    project.finish(project.submit(local=True))
    stored = [path for path in project.home.rglob("*") if path.is_file()]
    assert [path for path in stored if b"the-right-one" in path.read_bytes()] == []


def test_a_variable_in_a_command_is_exported_as_a_reference(project, tmp_path, monkeypatch):
    monkeypatch.setenv("SHORT", "hush")
    project.write("exp.yaml", "command: echo --note ${env:SHORT} key=${env:SHORT}")
    run = project.finish(project.submit(local=True))
    assert project.output(run) == "--note hush key=hush\n"
    assert b"hush" not in unzipped(jobctl.export(run.id, tmp_path / "out.zip").archive).replace(
        b"--note hush key=hush\n", b""
    )
