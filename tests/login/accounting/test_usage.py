import csv
import io
import json
import os
import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from project import until
from stored_runs import HOUR, Record, at

import jobctl
from jobctl.core.store import files
from jobctl.login.accounting import grant, ledger_reading
from jobctl.login.accounting.periods import Period

EUROS = {"per_gpu_hour": 1.5, "per_billing_hour": None, "currency": "EUR"}


def totals(**options):
    return {row.key: pytest.approx(row.gpu_hours.total) for row in jobctl.usage(**options).rows}


def waste(**options):
    return {(each.kind, each.cause): pytest.approx(each.gpu_hours) for each in jobctl.usage(**options).wasted.causes}


@pytest.fixture
def home(isolated, tmp_path):
    return tmp_path / "home"


@pytest.fixture
def berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def troubled(home):
    """Over New Year: a job that never starts its ranks, a hang, a crash at start-up, and an evaluation tried twice."""
    run = Record(home, "troubled", "2025-12-31T17:00")
    run.job("train-1", (0, 1, "NODE_FAIL"), (2, 16, "COMPLETED"))
    saved_then_hung = [("training", 0, 3), ("saving", 10, 5), ("training", 10, 5.5), ("training", 15, 6.5)]
    run.attempt(1, 2, 9, saved_then_hung, "interrupted", "hang")
    run.attempt(2, 9, 9.5, [], "interrupted", "port_in_use", resumed_from_step=10)
    run.attempt(3, 9.5, 16, [("training", 10, 10), ("finishing", 40, 16)], resumed_from_step=10)
    run.job("eval-40-1", (16, 16.25, "FAILED")).job("eval-40-2", (17, 18, "COMPLETED"))
    (run.dir / "jobs/eval-40-1.log").write_text("2026-01-01 09:15:00 jobctl: error [gpu_oom]: out of memory\n")
    return run


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("run", {"a": 2, "b": 4, "c": 8}),
        ("name", {"exp": 6, "solo": 8}),
        ("sweep", {"": 8, "g1": 6}),
        ("user", {"root": 10, "ada": 4}),
        ("account", {"root": 6, "lab": 8}),
        ("partition", {"gpu": 12, "scavenger": 2}),
        ("gpu_type", {"a100": 2, "h100": 4, "v100": 8}),
        ("outcome", {"completed": 10, "failed": 4}),
        ("month", {"2026-01": 6, "2026-03": 8}),
    ],
)
def test_each_grouping_divides_the_same_total(home, by, expected):
    member = {"origin": {"group": "g1", "group_name": "rates"}}
    Record(home, "a", **member).trained(1, partition="scavenger")
    Record(home, "b", state="failed", user="ada", **member).trained(2, tres="gres/gpu:h100=2")
    solo = Record(home, "c", "2026-03-10", name="solo").launch(1, gpu_type="v100")
    solo.trained(4, account="lab", tres="gres/gpu=2")
    Record(home, "without-a-job", **member)
    assert totals(by=by) == expected
    usage = jobctl.usage(by=by)
    assert (usage.gpu_hours.total, usage.runs, usage.unread) == (14, 3, [])
    assert by != "sweep" or [(row.name, row.runs) for row in usage.rows] == [(None, 1), ("rates", 2)]


def test_an_allocation_is_split_at_local_midnight_across_a_change_of_the_clocks(home, berlin):
    Record(home, "long", "2026-02-28T22:00").trained(2 + (31 * 24 - 1) + 5)
    assert totals(by="month") == {"2026-02": 4, "2026-03": 2 * 743, "2026-04": 10}
    assert totals(by="month", since="2026-02-28T23:00", until="2026-03-02") == {"2026-02": 2, "2026-03": 48}
    assert totals(since="2026-03", until="2026-04") == {"long": 2 * 743}
    assert totals(until="2026-02-28T22:00Z") == {"long": 2}
    assert totals(until="2026-02-28T22:00") == totals(since="2026-04-01T05:00") == {}


def test_a_suspended_job_is_charged_for_all_the_time_that_it_held_its_gpus(home):
    Record(home, "paused", "2026-01-31T20:00").job("train-1", (0, 8, "COMPLETED"), elapsed_s=2 * HOUR)
    assert totals(by="month") == {"2026-01": 8, "2026-02": 8}
    assert jobctl.show("paused").gpu_hours.total == 16


def test_waste_is_told_by_kind_and_cause_and_agrees_with_show(troubled):
    assert waste() == {
        ("false_starts", "node_failure"): 2,
        ("redone", "hang"): 2,
        ("stalls", "hang"): 5,
        ("false_starts", "port_in_use"): 1,
        ("failed_evaluations", "gpu_oom"): 0.5,
    }
    wasted = jobctl.usage().wasted
    shown = jobctl.show().gpu_hours_breakdown
    assert (wasted.total, wasted.false_starts) == pytest.approx((10.5, 3))
    assert (wasted.redone, wasted.stalls) == pytest.approx((shown.redone, shown.stalls))


def test_a_stall_is_charged_to_the_period_in_which_it_happened(troubled):
    december, january = jobctl.usage(by="month").rows
    assert (december.wasted.stalls, january.wasted.stalls) == pytest.approx((1, 4))
    assert (december.wasted.redone, january.wasted.redone) == pytest.approx((2, 0))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(hour=st.floats(-1, 19))
def test_two_periods_add_up_to_the_whole_wherever_they_meet(troubled, hour):
    def figures(**period):
        usage = jobctl.usage(**period)
        return [usage.gpu_hours.train, usage.gpu_hours.eval, usage.billing_hours or 0, usage.wasted.total]

    edge = datetime.fromtimestamp(troubled.zero + hour * HOUR)
    halves = zip(figures(until=edge), figures(since=edge), strict=True)
    assert [before + after for before, after in halves] == pytest.approx([30, 2.5, 97.5, 10.5])


def test_all_of_a_failed_run_is_wasted_once_until_it_is_resumed(troubled):
    troubled.launch(1, "failed", "loss_diverged")
    usage = jobctl.usage()
    assert usage.wasted.total == pytest.approx(usage.gpu_hours.total)
    assert waste()["failed_runs", "loss_diverged"] == 32.5 - 10.5
    troubled.launch(2).job("train-2", (20, 21, "COMPLETED"), launch=2)
    assert jobctl.usage().wasted.failed_runs == 0


def test_a_failed_extension_does_not_waste_the_launch_that_completed(home):
    run = Record(home, "a").trained(3).launch(2, "failed", "gpu_oom").job("train-2", (4, 5, "FAILED"), launch=2)
    run.attempt(2, 4, 5, [("training", 0, 4), ("finishing", 9, 5)], "failed", job_key="train-2", resumed_from_step=5)
    assert waste() == {("failed_runs", "gpu_oom"): 2}


def test_an_evaluation_that_gave_its_result_is_not_wasted_however_its_job_ended(home):
    run = Record(home, "a").trained(1).job("eval-6-1", (1, 2, "TIMEOUT")).job("eval-12-1", (1, 3, "TIMEOUT"))
    run.write("evals/6/result.json", "evals/6/result.json", job_id="25_eval-6-1", at=run.zero + 1.5 * HOUR)
    assert waste() == {("failed_evaluations", "time_limit"): 4}


def test_each_launch_keeps_its_price_and_currencies_are_never_added(project):
    run = Record(project.home, "a").launch(1, price=EUROS).trained(2).job("eval-6-1", (2, 3, "COMPLETED"))
    run.launch(2, price={"per_billing_hour": 10, "currency": "NOK"}).job("train-2", (5, 6, "COMPLETED"), launch=2)
    Record(project.home, "b").trained(4)
    usage = jobctl.usage(by="user")
    assert (usage.cost, usage.billing_hours, usage.gpu_hours_without_price) == ({"EUR": 9, "NOK": 60}, 48, 8)
    done = project.cli("usage", "--csv")
    assert "leaves out 8.00 GPU-hours that have no price" in done.stderr
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert list(rows[0])[:6] == ["run", "name", "train_gpu_hours", "eval_gpu_hours", "gpu_hours", "source"]
    assert [(row["cost_EUR"], row["cost_NOK"]) for row in rows] == [("9.0", "60.0"), ("", "")]


def test_a_named_profile_prices_only_what_recorded_no_price(project):
    Record(project.home, "a").launch(1, price=EUROS).trained(1)
    Record(project.home, "b").trained(1)
    Record(project.home, "c").trained(1, tres="gres/gpu:h100=2")
    project.write(
        "clusters/centre.yaml",
        "price: {per_gpu_hour: 2, currency: EUR}\ngpu_types: {h100: {price: {per_gpu_hour: 5, currency: EUR}}}",
    )
    assert [row.cost for row in jobctl.usage(cluster="centre").rows] == [{"EUR": 3}, {"EUR": 4}, {"EUR": 10}]


def test_a_price_by_billing_unit_is_not_guessed_where_slurm_gave_none(home):
    Record(home, "a").launch(1, price={"per_billing_hour": 1}).trained(1, tres="gres/gpu=2")
    usage = jobctl.usage()
    assert (usage.cost, usage.billing_hours, usage.gpu_hours_without_price) == ({}, None, 2)


def test_billing_units_count_where_slurm_does_not_account_gpus(home):
    run = Record(home, "a").trained(2, tres="billing=6,cpu=6", gpus=0)
    clock = {"started_at": run.zero + HOUR / 2, "seen_at": run.zero + 2 * HOUR}
    run.write("jobs/train-1.stay-0.json", "jobs/train-1.stay-0.json", **clock)
    usage = jobctl.usage()
    assert (usage.source, usage.gpu_hours.total, usage.billing_hours) == ("clock", 3, pytest.approx(12))


def test_the_table_fits_80_columns_and_loses_no_letter_or_digit(project, troubled):
    name = "学習率-" * 12
    Record(project.home, "my3687rjuwl", name=name).launch(1, price=EUROS).trained(600_000)
    lines = project.cli("usage").stdout.splitlines()
    assert max(len(line) + sum(ord(each) > 255 for each in line) for line in lines) <= 80
    assert lines[1].split()[2:] == ["1,200,000.0", "0.0000", "3,600,000.0", "1,800,000.00"]
    wide_letters = [letter for letter in "".join(lines) if ord(letter) > 255]
    assert "".join(wide_letters) == name.replace("-", "")
    assert ["stalls", "hang", "5.00", "0.0%"] in [line.split() for line in lines]


def test_a_sweeps_name_stays_text_in_a_spreadsheet(project):
    Record(project.home, "a", origin={"group": "g1", "group_name": "=1+1"}).trained(1)
    (row,) = csv.DictReader(io.StringIO(project.cli("usage", "--by", "sweep", "--csv").stdout))
    assert (row["sweep"], row["runs"], row["name"]) == ("g1", "1", "'=1+1")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"by": "gpu-type"}, "did you mean gpu_type"),
        ({"until": "2026-13"}, "not a date"),
        ({"since": "2026-01-31", "until": "2026-01-31"}, "is empty"),
        ({"cluster": "nowhere"}, "no cluster profile"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(jobctl.InputError, match=words):
        jobctl.usage(**options)


def test_a_run_that_cannot_be_read_is_named_and_the_rest_are_counted(project):
    runs = [Record(project.home, name).trained(1) for name in "abcde"]
    for run in runs[:3]:
        (run.dir / "jobs/train-1.final.json").rename(run.dir / "jobs/train-1.partial.json")
    (runs[1].dir / "launches/1/spec.json").unlink()
    runs[3].write("run.json", "run.json", format=99)
    done = project.cli("usage", "--json")
    usage = json.loads(done.stdout)
    assert [row["key"] for row in usage["rows"]] == ["a", "c", "e"]
    assert sorted(Path(each["dir"]).name for each in usage["unread"]) == ["b", "d"]
    assert "leave out 2 runs" in done.stderr
    shutil.rmtree(runs[1].dir)
    assert len(jobctl.usage().unread) == 1


def test_a_run_counts_once_when_its_home_is_known_by_two_paths_or_was_copied(home, tmp_path, monkeypatch):
    run = Record(home, "a").trained(1)
    shutil.copytree(home, tmp_path / "copy")
    run.job("eval-6-1", (1, 2, "COMPLETED"))
    (tmp_path / "link").symlink_to(home)
    monkeypatch.delenv("JOBCTL_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config/jobctl").mkdir(parents=True)
    for name in ("copy", "home", "link"):
        files.append_event(tmp_path / "config/jobctl/homes.jsonl", {"home": str(tmp_path / name)})
    assert totals() == {"a": 4}


def test_spent_counts_everyone_under_an_account_since_a_moment(home):
    Record(home, "a").trained(4, account="lab")
    Record(home, "b", user="ada").trained(2, account="lab")
    Record(home, "c").trained(8, account="other")
    ledger = ledger_reading.read([home])
    assert grant.spent_by_runs(ledger, None, Period()) == 28
    assert grant.spent_by_runs(ledger, "LAB", Period(at("2026-01-10T01:00"))) == 8
    assert grant.spent_by_runs(ledger_reading.read([home / "absent"]), None, Period()) == 0


class TestIndex:
    @pytest.fixture
    def indexed(self, home, troubled):
        troubled.launch(1, price=EUROS).age()
        Record(home, "other").trained(1).age()
        return jobctl.usage()

    def test_it_gives_the_same_answer_without_opening_a_run(self, home, indexed):
        for path in home.glob("runs/*/**/*.json"):
            path.write_text("")
        assert jobctl.usage() == indexed
        shutil.rmtree(home / "cache")
        assert jobctl.usage().rows == []

    def test_it_follows_an_evaluation_a_resume_a_deletion_and_a_new_run(self, home, troubled, indexed):
        troubled.job("eval-40-3", (20, 21, "COMPLETED")).age()  # even if the folder's time is put back
        assert totals() == {"other": 2, "troubled": 34.5}
        troubled.launch(2, "cancelled")
        assert totals(by="outcome") == {"cancelled": 34.5, "completed": 2}
        shutil.rmtree(troubled.dir)
        Record(home, "new").trained(3)
        assert totals() == {"new": 6, "other": 2}

    @pytest.mark.parametrize("damage", [lambda text: text[:200], lambda _: "[]", lambda text: text.replace("[[", "[")])
    def test_a_damaged_one_is_made_again(self, home, indexed, damage):
        (path,) = (home / "cache").iterdir()
        whole = path.read_text()
        path.write_text(damage(whole))
        assert (jobctl.usage(), path.read_text()) == (indexed, whole)

    def test_a_run_that_changed_lately_is_read_again_in_case_nfs_hid_a_file(self, home, monkeypatch):
        run = Record(home, "fresh").trained(1).age()

        def outcome(after_s):
            monkeypatch.setattr(time, "time", lambda: run.zero + after_s)
            return jobctl.usage(by="outcome").rows[0].key

        marker = run.dir / "launches/1/outcome.json"
        hidden = run.dir / "hidden"
        marker.rename(hidden)
        assert (outcome(0), (home / "cache").exists()) == ("failed", False)
        assert (outcome(10), (home / "cache").exists()) == ("failed", True)
        hidden.rename(marker)
        assert outcome(100) == "completed"

    def test_a_running_job_is_counted_up_to_now_each_time_and_costs_no_money_on_this_machine(self, project):
        project.write("clusters/priced.yaml", "price: {per_gpu_hour: 2}")
        project.script("import time\ntime.sleep(600)")
        run = Path(project.submit(local=True, cluster="priced").dir)
        until((run / "attempts/1/attempt.json").exists)
        for folder in ("jobs", "launches"):
            os.utime(run / folder, (0, 0))
        first, second = (jobctl.usage().gpu_hours.total for _ in range(2))
        assert 0 < first < second
        assert grant.spent_by_runs(ledger_reading.read([project.home]), None, Period()) == 0
        assert (jobctl.usage().wasted.total, jobctl.usage().cost) == (0, {})
