"""Commands, batch scripts and arguments, as `plan` shows them or refuses them."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import stacks

import jobctl
from jobctl.core.catalog import launchers
from jobctl.login.jobspec import program_arguments

PLACE = launchers.Rendezvous(nodes=2, ranks_per_node=4, node_rank="1", address="head", port="7")
TORCHRUNS = "--nnodes=2 --nproc_per_node=4 --node_rank=1 --master_addr=head --master_port=7"
ACCELERATES = (
    "--num_machines=2 --num_processes=8 --machine_rank=1 --main_process_ip=head --main_process_port=7 "
    "--rdzv_backend=static --deepspeed_multinode_launcher=standard"
)


def plan_of(line, *overrides):
    return jobctl.plan(None, overrides, words=shlex.split(line), local=True)[0]


def refusal(file, *overrides, words=()):
    with pytest.raises(jobctl.InputError) as caught:
        jobctl.plan(file, overrides, words=words, local=True)
    return str(caught.value)


@pytest.mark.parametrize(
    ("given", "final"),
    [
        ("torchrun t.py --nnodes 5", f"torchrun {TORCHRUNS} t.py --nnodes 5"),
        ("uv run python -m torch.distributed.run t.py", f"uv run python -m torch.distributed.run {TORCHRUNS} t.py"),
        ("accelerate launch t.py", f"accelerate launch {ACCELERATES} --multi_gpu t.py"),
        ("accelerate launch --config_file z.yaml t.py", f"accelerate launch {ACCELERATES} --config_file z.yaml t.py"),
        ("trl sft --config c.yaml", f"trl sft --config c.yaml {ACCELERATES} --multi_gpu"),
        ("axolotl train c.yml --launcher torchrun", f"axolotl train c.yml --launcher torchrun -- {TORCHRUNS}"),
        (
            "deepspeed t.py",
            "deepspeed --master_addr=head --master_port=7 --hostfile=HOSTFILE --node_rank=1 --no_ssh t.py",
        ),
    ],
)
def test_each_launcher_gets_the_rendezvous_in_its_own_terms(given, final):
    assert launchers.on_one_node(given.split(), PLACE).command == final.split()


@pytest.mark.parametrize(
    ("line", "overrides", "launcher"),
    [
        ("python train.py --with deepspeed", [], "srun"),
        ("A=1 torchrun train.py", [], "own"),
        ("bash run.sh", [], "own"),
        ("bash -c 'python train.py'", [], "srun"),
        ("python train.py", ["launcher=own"], "own"),
    ],
)
def test_a_command_that_starts_its_own_ranks_runs_once_on_each_node(project, line, overrides, launcher):
    project.write("train.py", "")
    project.write("run.sh", "cd .\naccelerate launch train.py")
    assert plan_of(line, *overrides).experiment["launcher"] == launcher


def test_words_reach_the_program_as_they_were_typed(project):
    project.write("show.py", "import json, sys\nprint(json.dumps(sys.argv[1:]))")
    words = ["", "007", "null", "a b", "${HOME}", "$(date)", "--name", "x=1", "--", "é\n"]
    project.cli(
        "submit", "--local", "--name", "n 1", "env.A=1", "--wait", "--", "python", "show.py", *words, "${run.id}"
    )
    run = jobctl.show(None)
    assert json.loads(project.output(run)) == [*words, run.id]
    assert run.name == "n 1" and run.program.startswith("python show.py '' 007 null 'a b'")
    jobctl.resume(run.id)
    project.finish(run)
    assert json.loads(project.output(run).splitlines()[-1]) == [*words, run.id]


def test_a_secret_in_a_command_is_not_written_down(project):
    project.write("show.py", "import sys\nprint(len(sys.argv[2]), len(sys.argv[3]))")
    words = ["python", "show.py", "--api-key", "k3y-Zq81xLw0Pp", "hub_token=t0k-Hh27cVb9Mm"]
    (run,) = jobctl.submit(None, words=words, local=True)
    assert project.output(project.finish(run)) == "14 24\n"
    stored = b"".join(path.read_bytes() for path in Path(run.dir).rglob("*") if path.is_file())
    assert b"Zq81xLw0Pp" not in stored and b"Hh27cVb9Mm" not in stored


def test_a_sweep_takes_a_command(project):
    project.write("train.py", "")
    project.write(
        "exp.yaml", "command: python train.py --note 'a b'\nargs: {opt.lr: 1}\nsweep: {grid: {args.opt.lr: [2, 3]}}"
    )
    lines = [plan.program for plan in jobctl.plan("exp.yaml", local=True)]
    assert lines == [f"python train.py --note 'a b' --opt.lr {lr}" for lr in (2, 3)]


@pytest.mark.parametrize(
    ("line", "overrides", "expected"),
    [
        ("pyhton train.py", [], "the command pyhton was not found\n  did you mean python?"),
        ("train.py", [], "write: python train.py"),
        ("python trian.py", [], "trian.py"),
        (
            "torchrun --nproc_per_node 8 train.py",
            ["resources.gpus=2"],
            "nproc_per_node 8, but the resources make that 2",
        ),
        ("python train.py", ["deepspeed=zero2"], "no Trainer that the DeepSpeed config could reach"),
        ("python train.py --deepspeed z.json", ["deepspeed=zero2"], "name another DeepSpeed config"),
        ("python train.py ${run.deepspeed}", [], "there is none"),
    ],
)
def test_a_mistake_in_a_command_is_refused(project, line, overrides, expected):
    project.write("train.py", "print(1)")
    assert expected in refusal(None, *overrides, words=line.split())


def test_a_line_that_needs_a_shell_is_refused(project):
    project.write("exp.yaml", "command: python -V | tee log")
    assert refusal("exp.yaml").startswith("exp.yaml:1: command is run without a shell")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"#!/bin/bash\r\necho\r\n", "job.sbatch:1: this script has Windows line endings"),
        (b"#!/bin/bash\r#SBATCH -N2\recho\r", "job.sbatch:1: this script's lines end in CR alone"),
        (b"#SBATCH -N1\necho\n", "job.sbatch:1: a batch script must begin with a shebang"),
        (b"\xef\xbb\xbf#!/bin/bash\n", "byte-order mark"),
        (b"#!/bin/bash\n\n#SBATCH --ndoes=2\n", "job.sbatch:3: sbatch has no option --ndoes\n  did you mean --nodes?"),
        (b"#!/bin/bash\n#SBATCH --time = 5\n", "job.sbatch:2: '5' on this #SBATCH line"),
        (b"#!/bin/bash\n#SBATCH --time=soon\n", "job.sbatch:2: resources.time"),
        (b"#!/bin/bash\n#SBATCH --wait\n", "job.sbatch:2: jobctl cannot honour --wait"),
        (b"#!/bin/bash\n#SBATCH -N1\n#SBATCH hetjob\n", "job.sbatch:3: jobctl cannot supervise a heterogeneous job"),
        (b"#!/bin/bash\n#SBATCH -d singleton\n", "job.sbatch:2: jobctl cannot honour --dependency=singleton"),
        (b"#!/bin/bash\n#SBATCH -a 1-99999999999\n", "job.sbatch:2: --array=1-99999999999 is not a list of at most"),
    ],
)
def test_a_mistake_in_a_batch_script_is_refused_with_its_line(project, content, expected):
    (project.dir / "job.sbatch").write_bytes(content)
    assert expected in refusal("job.sbatch")


def test_false_reaches_a_parser_of_transformers_and_is_left_out_for_argparse(project):
    settings = "args: {remove_unused_columns: false, quick: false, amp: true}"
    project.script("import argparse", settings)
    assert project.plan(local=True).program == "python main.py --amp"
    project.script("from options import parse", settings)
    project.write("options.py", "parser = HfArgumentParser([])\nparser.add_argument('--quick', action='store_true')")
    assert project.plan(local=True).program == "python main.py --remove_unused_columns false --amp"


def test_hydras_arguments_are_overridden_by_name(project):
    project.write("main.py", "@hydra.main()\ndef main(): ...")
    project.write("exp.yaml", "command: python main.py seed=1 note=a\nargs: {optimizer: {lr: 1, betas: [0.8, 0.9]}}")
    line = project.plan("args.optimizer.lr=2e-5", "args.seed=7", local=True).program
    assert shlex.split(line) == [
        "python",
        "main.py",
        "note=a",
        "optimizer.lr=2e-5",
        "optimizer.betas=[0.8,0.9]",
        "seed=7",
    ]


@pytest.mark.full
@pytest.mark.parametrize("text", ["a b,c", "it's", "1.10", "null", "back\\", "a\\'b", "", "x=[1]"])
def test_hydra_reads_text_as_it_was_meant(project, text):
    shutil.copy(stacks.PROGRAMS / "train_hydra.py", project.dir)
    words = program_arguments.words({"note": text, "verbose": False, "optimizer": {"betas": [0.5, 0.6]}}, "hydra")
    output = subprocess.check_output([stacks.python_of("hydra"), "train_hydra.py", *words], env=os.environ)
    config = json.loads(output)
    assert (config["note"], config["verbose"], config["optimizer"]["betas"]) == (text, False, [0.5, 0.6])


@pytest.mark.parametrize(
    ("settings", "override", "expected"),
    [
        ("script: main.py\nargs: {optimizer.lr: 1}", "args.optimizer.lr=2", "--optimizer.lr 2"),
        ("script: main.py\nargs: {--optimizer.lr: 1}", "args.optimizer.lr=2", "--optimizer.lr 2"),
        ("command: python main.py --optimizer.lr -1 --x", "args.optimizer.lr=2", "--x --optimizer.lr 2"),
        ("command: python main.py --lr=1 file", "args.lr=2", "file --lr 2"),
        ("command: python main.py --amp file", "args.amp=false", "file"),
        ("command: python main.py --sizes 1 2 --x", "args.sizes=[3]", "--x --sizes 3"),
    ],
)
def test_an_override_replaces_the_argument_that_it_names(project, settings, override, expected):
    project.write("main.py", "")
    project.write("exp.yaml", settings)
    assert project.plan(override, local=True).program == f"python main.py {expected}"


def test_false_reaches_a_script_of_trl(project):
    project.write("exp.yaml", "module: trl.scripts.sft\nargs: {remove_unused_columns: false}")
    assert project.plan(local=True).program.endswith("--remove_unused_columns false")


def test_a_command_is_rerun_exported_and_debugged(project):
    project.write("main.py", "print('first')")
    (run,) = jobctl.submit(None, words=["python", "main.py"], local=True)
    project.finish(run)
    project.write("main.py", "print('second')")
    for original in (run.id, jobctl.export(run.id).archive):
        (again,) = jobctl.rerun(original, local=True)
        assert project.output(project.finish(again)) == "first\n"
    assert "second" in project.cli("debug", "--local", "--", "python", "main.py").stdout


def test_a_pipeline_takes_a_command_and_a_batch_script(project):
    project.write("job.sbatch", "#!/bin/bash\n#SBATCH --time=7\ncat made.txt\n")
    stages = """
        stages:
          make: {command: [bash, -c, "echo made > made.txt"]}
          use: {script: job.sbatch, launcher: sbatch, after: make}
    """
    project.write("exp.yaml", stages)
    _, second = jobctl.submit("exp.yaml", local=True)
    details = project.finish(second)
    assert (project.output(details), details.experiment["resources"]["time"]) == ("made\n", "00:07:00")
