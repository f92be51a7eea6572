import pytest

from jobctl.core.state import save_interval
from jobctl.core.store import fault_history
from jobctl.core.store.fault_history import Exposure
from jobctl.core.store.run import Run

HOUR_S = 3600


@pytest.mark.parametrize("stall_s", [0.5, 6, 149])
def test_saving_takes_about_a_hundredth_of_the_time(stall_s):
    assert stall_s / save_interval.learned_s(stall_s, stall_s, None) == pytest.approx(0.01, rel=0.05)


def test_frequent_faults_bring_the_saves_closer_together():
    assert save_interval.learned_s(100, 100, 2 * HOUR_S) == 1200


def test_a_cheap_stall_does_not_keep_the_shared_disk_busy():
    assert save_interval.learned_s(1, 149, None) == 4 * 149
    assert save_interval.learned_s(0.01, 0.01, None) == 30


def test_the_sites_faults_count_for_their_partition_and_grow_with_the_nodes(project):
    project.script("")
    run = Run.open(project.home / "runs" / project.finish(project.submit(local=True)).id)
    assert fault_history.time_between_faults_s(run, "a/scavenger", 1) is None
    for lost_work in (True, False, True):
        fault_history.record(run, Exposure("a/scavenger", 8 * HOUR_S, lost_work))
    (project.home / "cache/faults-colleague.jsonl").write_text(
        '"a/scav\n{"place": "a/gpu", "node_s": 1, "lost_work": true}\n'
    )
    assert fault_history.time_between_faults_s(run, "a/scavenger", 1) == 24 * HOUR_S
    assert fault_history.time_between_faults_s(run, "a/scavenger", 4) == 6 * HOUR_S
