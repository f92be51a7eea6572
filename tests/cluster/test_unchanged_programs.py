"""Other people's trainers and batch scripts, unedited, through a time limit and a preemption on two ranks."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import stacks
from project import until
from weights import largest_difference

import jobctl

STEPS = 70
UNDER_THREAT = ["resources.partition=scavenger", "resources.time=1m", "recovery.max_restarts=5"]
HEADER = "#!/bin/bash\n#SBATCH -N2 --gres=gpu:1\n#SBATCH --ntasks-per-node=1\n"
RENDEZVOUS = "export MASTER_ADDR=127.0.0.1 MASTER_PORT=$((20000 + SLURM_JOB_ID % 1000 + $$ % 9000))\n"
TORCHRUN = "torchrun --nnodes 2 --nproc_per_node 1 --rdzv_backend c10d --rdzv_endpoint $MASTER_ADDR:$MASTER_PORT"
ACCELERATE = (
    "accelerate launch --multi_gpu --num_machines 2 --num_processes 2 --main_process_ip $MASTER_ADDR "
    "--main_process_port $MASTER_PORT --machine_rank \\$SLURM_PROCID"
)
BATCH_FORMS = {
    "torchrun": f'srun {TORCHRUN} --local_addr 127.0.0.1 train.py "$@"',
    "srun-python": 'srun python train.py "$@"',
    "accelerate": f'srun bash -c "{ACCELERATE} train.py $*"',
    "bash-c": 'srun bash -c "python train.py $*; echo after >> after-task.txt"',
    "framework": (
        "export FORCE_TORCHRUN=1 NNODES=2 NPROC_PER_NODE=1\n"
        'srun bash -c "NODE_RANK=\\$SLURM_NODEID llamafactory-cli $*"'
    ),
}


@pytest.fixture
def lab(slurm, project, monkeypatch, tmp_path):
    shutil.copy(stacks.PROGRAMS / "train.py", project.dir)
    shutil.copy(stacks.PROGRAMS / "pacer.py", project.dir / "sitecustomize.py")
    variables = stacks.OFFLINE | {"HF_HOME": tmp_path / "hf", "MODELSCOPE_CACHE": tmp_path / "ms", "OMP_NUM_THREADS": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return project


def activate(monkeypatch, stack):
    if stack:
        monkeypatch.setenv("PATH", f"{stacks.python_of(stack).parent}{os.pathsep}{os.environ['PATH']}")


def plain_arguments(model, output, *more):
    settings = {"model": model, "data": stacks.DATA, **stacks.training_arguments(output, STEPS, 4)}
    return [*stacks.as_options(settings), "--save_steps", "1000", *more]


def final_weights(output):
    folders = [output, *output.glob(f"v*/checkpoint-{STEPS}")]
    return next(folder for folder in folders if list(folder.glob("*model.safetensors")))


def survive(slurm, project, submit, output):
    """Puts the run through a time limit and a preemption. Each step must have been done once, on two ranks."""
    steps_log = output.with_suffix(".steps")
    slow = Path(f"{steps_log}.slow")
    slow.touch()
    (run,) = submit(output, [*UNDER_THREAT, f"env.STEPS_LOG={steps_log}"])

    def attempts():
        details = jobctl.show(run.id)
        assert details.state in ("pending", "running"), project.cli("logs", run.id).stdout[-5000:]
        return details.attempts

    second = until(lambda: attempts()[1:], 200)[0]
    if not second.resumed_from_step:  # on a busy machine, a minute may be too short to start in
        slurm("scontrol", "update", f"JobId={second.job_id}", "TimeLimit=2")
    attempt = until(lambda: [each for each in attempts() if each.resumed_from_step], 400)[0]
    slurm("scontrol", "update", f"JobId={attempt.job_id}", "TimeLimit=30")
    project.reach_step(run, attempt.resumed_from_step + 2, attempt.number)
    slurm.preempt(attempt.nodes[0])
    until(Path(run.dir, "attempts", str(attempt.number + 1)).exists, 180)
    assert not (output / "after-train.txt").exists()
    slow.unlink()
    slurm("scontrol", "update", f"JobId={jobctl.show(run.id).job_id}", "TimeLimit=30")
    details = project.finish(run)
    assert {"time_limit", "preempted"} <= {each.cause for each in details.attempts}
    done = steps_log.read_text().splitlines()
    if attempt.number > 2:  # the limit has cut off a slow start, perhaps within its first step
        done = done[-STEPS:] if set(done[:-STEPS]) <= {"1 2"} else done
    assert done == [f"{step} 2" for step in range(1, STEPS + 1)]
    assert (details.step, details.not_attached) == (STEPS, None)
    return details


def assert_as_uninterrupted(slurm, project, submit, tmp_path):
    (reference,) = submit(tmp_path / "reference", ["attach=false", "name=reference"])
    project.finish(reference)
    details = survive(slurm, project, submit, tmp_path / "out")
    assert largest_difference(final_weights(tmp_path / "reference"), final_weights(tmp_path / "out")) == 0
    return details


@pytest.mark.parametrize(
    ("stack", "more"),
    [
        pytest.param(None, [], id="ours", marks=pytest.mark.full),
        pytest.param("transformers-4.46", ["--lora"], id="4.46-lora", marks=pytest.mark.full),
        pytest.param("transformers-4.57", [], id="4.57", marks=pytest.mark.full),
        pytest.param(None, ["--lora", "--deepspeed", "${run.deepspeed}"], id="deepspeed-lora", marks=pytest.mark.full),
    ],
)
def test_a_plain_trainer_script(slurm, lab, monkeypatch, tmp_path, tiny_model, stack, more):
    activate(monkeypatch, stack)
    sharding = ["deepspeed=zero2"] if "--deepspeed" in more else []

    def submit(output, overrides):
        # With the hook, the config must arrive without being passed.
        given = more if "attach=false" in overrides else more[:1]
        words = ["python", "train.py", *plain_arguments(tiny_model, output, *given)]
        return jobctl.submit(None, ["resources.gpus=2", *sharding, *overrides], words=words)

    details = assert_as_uninterrupted(slurm, lab, submit, tmp_path)
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(tmp_path / "reference"))
    assert bool(list(Path(details.latest.path).glob("global_step*"))) == bool(sharding)


@pytest.mark.full
@pytest.mark.parametrize(("framework", "nodes"), [("trl", 1), ("llamafactory", 2), ("swift", 1)])
def test_a_frameworks_command(slurm, lab, tmp_path, tiny_model, framework, nodes):
    def submit(output, overrides):
        words = getattr(stacks, f"{framework}_command")(tmp_path / "inputs", tiny_model, output, STEPS, 4)
        return jobctl.submit(None, [f"resources.nodes={nodes}", "resources.gpus=2", *overrides], words=words)

    assert_as_uninterrupted(slurm, lab, submit, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("form", BATCH_FORMS)
def test_a_batch_script_on_two_nodes(slurm, lab, monkeypatch, tmp_path, tiny_model, form):
    lab.write("job.sbatch", f"{HEADER}{RENDEZVOUS}{BATCH_FORMS[form]}\necho done >> {tmp_path}/done-$SLURM_JOB_NAME\n")
    if form == "framework":
        activate(monkeypatch, "llamafactory")

    def words_for(output):
        if form == "framework":
            return stacks.llamafactory_command(tmp_path / "inputs", tiny_model, output, STEPS, 4)[1:]
        return plain_arguments(tiny_model, output)

    reference = ["sbatch", "--wait", "-J", "reference", "job.sbatch", *words_for(tmp_path / "reference")]
    subprocess.run(reference, check=True, timeout=400)

    def submit(output, overrides):
        return jobctl.submit("job.sbatch", overrides, words=words_for(output))

    survive(slurm, lab, submit, tmp_path / "out")
    assert largest_difference(tmp_path / "reference", tmp_path / "out") == 0
    assert (tmp_path / "done-job.sbatch").read_text() == "done\n"
    if form == "bash-c":  # two tasks of the reference, and two of the last attempt
        assert (lab.dir / "after-task.txt").read_text() == "after\n" * 4


def test_a_batch_script_saves_on_preemption_and_goes_on(slurm, lab, tmp_path, tiny_model):
    line = 'srun bash -c "python train.py $*; true"'
    lab.write("job.sbatch", f"#!/bin/bash\n#SBATCH -p scavenger -G1\n{RENDEZVOUS}{line}\n")
    steps_log = tmp_path / "steps"
    slow = Path(f"{steps_log}.slow")
    slow.touch()
    words = plain_arguments(tiny_model, tmp_path / "out")
    (run,) = jobctl.submit("job.sbatch", [f"env.STEPS_LOG={steps_log}"], words=words)
    lab.reach_step(run, 2)
    slurm.preempt(jobctl.show(run.id).attempts[0].nodes[0])
    until(Path(run.dir, "attempts/2").exists, 180)
    slow.unlink()
    assert [attempt.cause for attempt in lab.finish(run).attempts] == ["preempted", None]
    assert steps_log.read_text().splitlines() == [f"{step} 1" for step in range(1, STEPS + 1)]


@pytest.mark.full
def test_lightning_saves_on_preemption_and_goes_on(slurm, lab, monkeypatch, tmp_path, tiny_model):
    activate(monkeypatch, "lightning")
    shutil.copy(stacks.PROGRAMS / "train_lightning.py", lab.dir)
    settings = {"model": tiny_model, "data": stacks.DATA, "output_dir": tmp_path / "out", "max_steps": 40}
    settings |= {"devices": 2, "step_seconds": 0.4, "steps_log": tmp_path / "steps"}
    words = ["python", "train_lightning.py", *stacks.as_options(settings)]
    (run,) = jobctl.submit(None, ["resources.gpus=2", "resources.partition=scavenger"], words=words)
    lab.reach_step(run, 2)
    slurm.preempt(jobctl.show(run.id).attempts[0].nodes[0])
    details = lab.finish(run)
    assert [attempt.cause for attempt in details.attempts] == ["preempted", None]
    assert details.step == 40 and details.loss is not None
    # The module logs a step after the callbacks have run, and so not the step at which the run saved and stopped.
    logged = [str(step) for step in range(1, 41) if step != details.attempts[1].resumed_from_step]
    assert (tmp_path / "steps").read_text().split() == logged
