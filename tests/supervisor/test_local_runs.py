"""The supervisor with real processes, on the local backend."""

import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest
from project import until

import jobctl
from jobctl.supervisor import ports


def run_script(project, code, settings="", state="completed"):
    project.script(code, settings)
    return project.finish(project.submit(local=True), state)


def test_a_reserved_port_is_given_to_nobody_else_yet_rank_0_can_listen():
    with ports.reserved_here() as rendezvous:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", rendezvous.torch_port))
        socket.create_server(("127.0.0.1", rendezvous.torch_port)).close()


def test_a_rank_that_sleeps_is_named_while_the_others_wait_for_it(project):
    code = """
        import os, time, jobctl
        job = jobctl.join()
        def load_batch():
            time.sleep(600)
        for step in (1, 2):
            if (job.rank, step) == (2, 2):
                load_batch()
            job.should_save(step)
    """
    details = run_script(project, code, "resources: {gpus: 3}\nrecovery: {hang_timeout: 2s, max_restarts: 0}", "failed")
    why = jobctl.why(details.id)
    assert (why.cause, why.rank) == ("hang", 2)
    assert why.evidence[0].endswith("in load_batch")


@pytest.mark.parametrize(
    "death, cause, summary",
    [
        (signal.SIGKILL, "unknown", "killed by signal 9"),
        (signal.SIGSEGV, "unknown", "killed by signal 11"),
        (signal.SIGABRT, "network", "connection"),  # as NCCL ends a rank that has lost its connection
    ],
)
def test_a_broken_connection_in_a_ranks_log_does_not_hide_its_sudden_death(project, death, cause, summary):
    """A loader's worker prints this when its rank dies as it fetches a batch."""
    code = f"""
        import os, traceback
        try:
            raise ConnectionResetError(104, "Connection reset by peer")
        except OSError:
            traceback.print_exc()
        os.kill(os.getpid(), {death.value})
    """
    why = jobctl.why(run_script(project, code, "recovery: {max_restarts: 0}", "failed").id)
    assert why.cause == cause
    assert summary in why.summary


def test_a_rank_that_is_killed_under_torchrun_is_not_taken_for_a_broken_network(project):
    code = """
        import os, signal, torch.distributed
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that it lives to print its error
        torch.distributed.barrier()
    """
    settings = "launcher: torchrun\nresources: {gpus: 2}\nrecovery: {max_restarts: 0}"
    run = run_script(project, code, settings, "failed")
    assert "by peer" in project.output(run)
    assert "killed by signal 9" in jobctl.why(run.id).summary


def test_output_and_heartbeats_are_progress_and_saving_has_its_own_allowance(project):
    code = """
        import time, jobctl
        time.sleep(2)
        for _ in range(5):
            print("alive")
            time.sleep(0.4)
        job = jobctl.join()
        for _ in range(5):
            job.heartbeat()
            time.sleep(0.4)
        with job.checkpoint(1):
            time.sleep(2.5)
    """
    assert len(run_script(project, code, "recovery: {hang_timeout: 1.5s}").attempts) == 1


def test_a_silent_start_ends_after_the_start_up_allowance(project):
    details = run_script(
        project, "import time\ntime.sleep(600)", "recovery: {startup_timeout: 1s, max_restarts: 1}", "failed"
    )
    assert [attempt.cause for attempt in details.attempts] == ["hang", "hang"]
    assert "recovery.startup_timeout" in jobctl.why(details.id).advice


def test_saves_by_the_clock_and_a_limit_on_checkpoints(project):
    project.countdown("args: {steps: 60, step-seconds: 0.05}\nrecovery: {save_every: 0.5s}\ncheckpoints: {limit: 2}")
    details = project.finish(project.submit(local=True))
    assert len(details.checkpoints) == 2
    assert details.checkpoints[0].step > 30


def test_a_script_that_exits_0_when_told_to_stop_has_not_finished(project):
    project.script("import signal, sys, time\nsignal.signal(15, lambda *_: sys.exit(0))\nprint('up')\ntime.sleep(600)")
    run = project.submit(local=True)
    until(lambda: project.output(run))
    with pytest.raises(jobctl.InputError, match="cannot save on request"):
        jobctl.save(run.id)
    assert jobctl.save(run.id, stop=True).state == "stopped"


def test_an_error_that_a_rank_survived_is_not_blamed_for_its_later_death(project):
    code = """
        import os, traceback
        if os.environ["JOBCTL_ATTEMPT"] == "1":
            try:
                import optional_package
            except ImportError:
                traceback.print_exc()
            print("training\\n" * 20)
            os.kill(os.getpid(), 9)
    """
    assert [attempt.cause for attempt in run_script(project, code).attempts] == ["unknown", None]


def test_nothing_outlives_an_attempt(project):
    code = """
        import os, subprocess
        print(subprocess.Popen(["setsid", "sleep", "600"]).pid, os.environ["JOBCTL_NODE_DIR"])
    """
    pid, node_dir = project.output(run_script(project, code)).split()
    until(lambda: not Path(f"/proc/{pid}/exe").exists(), 5)
    assert node_dir.startswith(tempfile.gettempdir())
    assert not Path(node_dir).exists()


def test_a_killed_supervisor_is_replaced_and_the_run_goes_on(project, tmp_path):
    project.dawdling_countdown(f"notify: {{command: 'echo $JOBCTL_STATE >>{tmp_path}/told'}}")
    run = project.submit(local=True)
    project.reach_step(run, 103)
    os.kill(project.process_of(run, "supervise"), signal.SIGKILL)
    until(Path(run.dir, "launches/1/outcome.json").exists)
    details = project.finish(run)
    assert [(attempt.reason, attempt.resumed_from_step) for attempt in details.attempts] == [
        ("its supervisor was killed", None),
        (None, 100),
    ]
    assert (tmp_path / "told").read_text() == "completed\n"
    assert details.allocations[0]["elapsed_s"] >= sum(attempt.elapsed_s for attempt in details.attempts)


def test_ranks_die_with_their_whole_job_and_wait_gives_the_run_another(project):
    project.dawdling_countdown()
    run = project.submit(local=True)
    project.reach_step(run, 103)
    os.kill(project.process_of(run, "job"), signal.SIGKILL)
    until(lambda: project.rank_process(run, 0) is None, 10)
    assert jobctl.why(run.id).summary == "its supervisor was killed"
    assert [attempt.resumed_from_step for attempt in project.finish(run).attempts] == [None, 100]


def test_a_rank_that_sees_one_gpu_uses_it(project):
    code = "import os\nprint(os.environ['LOCAL_RANK'])"
    details = run_script(project, code, "resources: {gpus: 2}\nenv: {CUDA_VISIBLE_DEVICES: 3}")
    assert project.output(details, rank=1) == "0\n"


def test_a_framework_under_torchrun_saves_on_term_and_goes_on_from_its_own_checkpoints(project):
    code = """
        import os, pathlib, signal, sys, time
        saved = pathlib.Path(sys.argv[1], os.environ["RANK"])
        if not saved.exists():
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), saved.touch(), sys.exit(0)))
            print("ready", flush=True)
            time.sleep(100)
        print(f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']} went on\\n", end="")
    """
    project.script(code, 'launcher: torchrun\nargs: ["${run.checkpoints}"]\nresources: {nodes: 2}')
    run = project.submit(local=True)
    until(lambda: project.output(run).count("ready") == 2)
    jobctl.save(run.id, stop=True)
    project.finish(run, "stopped")
    output = project.output(project.finish(jobctl.resume(run.id)[0]))
    assert all(f"rank {rank} of 2 went on" in output for rank in (0, 1))
