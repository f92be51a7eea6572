import pytest

from jobctl.core.diagnosis.causes import diagnose
from jobctl.core.store.attempts import Attempt, Progress
from jobctl.core.store.spec import Recovery
from jobctl.supervisor.decision import Ending, Next, decide
from jobctl.supervisor.lead_time import lead_s


def after(*history, max_restarts=2, can_move=True, joined=True, **ending):
    """The next step after these attempts. Each is given as its cause, with a + if it saved a new checkpoint.

    A ~ says that it finished parts of the data.
    """
    attempts = []
    for number, cause in enumerate(history):
        attempt = Attempt(
            number=number,
            launch=1,
            job_key="train-1",
            restart=0,
            job_id="7",
            nodes=[],
            gpus=1,
            started_at=0,
            resumed_from_step=None,
            diagnosis=diagnose(cause.rstrip("+~")),
            progressed="+" in cause,
            reports_progress=joined,
            prepared_data="~" in cause,
        )
        attempts.append(attempt)
    recovery = Recovery(max_restarts, False, {}, None, None, 1)
    return decide(Ending(diagnosis=attempts[-1].diagnosis, **ending), attempts, recovery, can_move=can_move).next


@pytest.mark.parametrize("cause", ["user_code", "gpu_oom", "host_oom", "bad_data", "loss_diverged", "disk_full"])
def test_a_fault_that_will_repeat_fails_once(cause):
    assert after(f"{cause}+") is Next.END


def test_transient_faults_retry_until_there_are_too_many_without_progress():
    assert after("hang", "network") is Next.RESTART_HERE
    assert after("hang", "network", "hang") is Next.END
    assert after("hang", "network", "hang+") is Next.RESTART_HERE
    assert after("hang+", max_restarts=0) is Next.END


def test_limits_and_preemptions_are_no_faults_unless_nothing_ever_gets_saved():
    assert after(*["time_limit+"] * 9, max_restarts=0) is Next.MOVE
    assert after(*["preempted"] * 9, max_restarts=0) is Next.MOVE
    assert after(*["time_limit~"] * 9, max_restarts=0) is Next.MOVE
    assert after(*["time_limit"] * 3) is Next.END
    assert after("time_limit", joined=False) is Next.END


def test_a_cancelled_run_never_goes_on_and_the_users_own_job_is_never_requeued():
    assert after("time_limit+", cancelled=True) is Next.END
    assert after("time_limit+", can_move=False) is Next.LEAVE
    assert after("node_failure", evicted=True) is Next.LEAVE


def test_the_lead_fits_the_measured_save_and_the_jobs_length():
    hours_12 = 43200
    slow_save = Progress(1, 0, step_s=20, save_s=400)
    assert (lead_s(hours_12, None, None), lead_s(60, None, None)) == (600, 15)
    assert lead_s(60, 300, None) == 30
    assert lead_s(hours_12, 300, Progress(1, 0, step_s=1, save_s=5)) == 300
    assert 2 * 420 <= lead_s(hours_12, 300, slow_save) < 900
