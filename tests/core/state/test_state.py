from hypothesis import given
from hypothesis import strategies as st

from jobctl.core.backends.queries import QueueRow
from jobctl.core.state import evaluating, job_state, retention
from jobctl.core.state.job_state import QueueAnswer
from jobctl.core.store.checkpoints import Checkpoint
from jobctl.core.store.evaluations import Ranking
from jobctl.core.store.jobs import Accounting, Allocation, AllocationClock, Job, Submission

SUBMISSION = Submission("train-1", "a.b.train-1", 1, "sbatch", "someone", 4, 0, job_id="7")
NOW = 10_000


def row(state, start, elapsed_s, source="sacct"):
    ended_at = None if state == "RUNNING" else start + elapsed_s
    return Allocation("7", state, start, ended_at, elapsed_s, 4, source, nodes="n1")


def clock(restart, start, end):
    return AllocationClock(restart, "7", ["n1"], start, end, ended=True)


def test_a_running_requeued_job_counts_stored_live_and_not_yet_stored_allocations():
    stored = Accounting([row("REQUEUED", 0, 900)], restarts=1, final=False)
    job = Job(SUBMISSION, [clock(0, 1, 899), clock(1, 1000, 1900), clock(2, 2000, 2010)], stored)
    seen = QueueAnswer(QueueRow("a.b.train-1", row("RUNNING", 2000, 900, "squeue"), restarts=2))
    found = job_state.derive(job, seen, NOW)
    assert [each.source for each in found.allocations] == ["sacct", "clock", "squeue"]
    assert found.gpu_hours == 3


def test_rows_that_lag_behind_are_not_stored_as_final():
    job = Job(SUBMISSION, [clock(0, 0, 9), clock(1, 20, 29)])
    first = row("REQUEUED", 0, 10)
    for rows in ([], [first], [first, row("RUNNING", 20, 5)]):
        assert job_state.accounting_from(job, QueueAnswer(), rows, NOW) is None
    assert job_state.accounting_from(job, QueueAnswer(), [first, row("COMPLETED", 20, 10)], NOW).final


def test_a_requeued_row_that_never_got_its_start_does_not_hold_up_the_later_rows():
    job = Job(SUBMISSION, [clock(0, 0, 1), clock(1, 20, 900)])
    first = Allocation("7", "REQUEUED", None, 1, 0, 0, "sacct", nodes="n1")
    lagging = Allocation("7", "COMPLETED", None, 920, 0, 0, "sacct", nodes="n1")
    assert job_state.accounting_from(job, QueueAnswer(), [first, lagging], NOW) is None
    accounting = job_state.accounting_from(job, QueueAnswer(), [first, row("COMPLETED", 20, 900)], NOW)
    assert job_state.derive(Job(SUBMISSION, job.clocks, accounting), None, NOW).gpu_hours == 1


def test_a_job_cancelled_just_after_a_requeue_is_cancelled():
    job = Job(SUBMISSION, [clock(0, 0, 9)])
    accounting = job_state.accounting_from(job, QueueAnswer(), [row("REQUEUED", 0, 10)], NOW)
    assert job_state.derive(Job(SUBMISSION, job.clocks, accounting), None, NOW).was_cancelled


def test_a_suspended_job_or_one_in_a_new_state_is_not_over():
    for state in ("SUSPENDED", "SOMETHING_NEW"):
        seen = QueueAnswer(QueueRow("a.b.train-1", row(state, 0, 5, "squeue")))
        assert job_state.phase_of(Job(SUBMISSION), seen, NOW) == job_state.RUNNING


def test_the_best_is_the_earliest_lowest_score_and_never_nan():
    scores = {1: None, 2: 0.5, 3: 0.5, 4: 0.7}
    found = [evaluating.Evaluation(step, None, "completed", {"loss": score}) for step, score in scores.items()]
    assert evaluating.best_step(found, Ranking("loss", False)) == 2


@given(st.lists(st.booleans(), min_size=1, max_size=12), st.none() | st.integers(1, 3), st.sets(st.integers(0, 11)))
def test_rotation_keeps_the_latest_the_needed_and_the_users_limit(wanted, limit, needed):
    checkpoints = [Checkpoint(step, 1, 1, wanted=each) for step, each in enumerate(wanted)]
    kept = [each for each in checkpoints if each not in retention.surplus(checkpoints, limit, needed)]
    asked_for = [each.step for each in checkpoints if each.wanted]
    required = {len(wanted) - 1, *asked_for[-(limit or 99) :], *(needed & set(range(len(wanted))))}
    assert {each.step for each in kept} == required
