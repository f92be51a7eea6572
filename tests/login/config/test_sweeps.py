import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jobctl
from jobctl.core.store import rungs


def settings(project, sweep, *overrides, rest=""):
    project.script("", f"args: {{lr: 1}}\nsweep: {sweep}\n{rest}")
    return [plan.experiment for plan in jobctl.plan("exp.yaml", overrides, check=False)]


def test_a_sweep_is_the_product_of_its_parts_over_any_key(project):
    sweep = "{grid: {args.lr: [1e-5, 2e-5]}, variants: [{resources.nodes: 2}, {resources: {time: 1h}}], seeds: [7, 8]}"
    runs = settings(project, sweep, rest="env: {OUT: 'lr${args.lr}'}")
    seen = {
        (each["env"]["OUT"], each["resources"]["nodes"], each["resources"].get("time"), each["args"]["seed"])
        for each in runs
    }
    shapes = [(2, None), (1, "01:00:00")]
    assert seen == {(lr, *shape, seed) for lr in ("lr1e-5", "lr2e-5") for shape in shapes for seed in (7, 8)}
    assert len({each["name"] for each in runs}) == 8
    assert len(settings(project, sweep, "sweep.grid.args.lr=[3]")) == 4


def test_draws_are_seeded_log_uniform_and_kept_when_there_are_more(project):
    def drawn(count, more=""):
        sweep = f"{{random: {{count: {count}, args.lr: {{log_uniform: [1e-6, 1e-2]}}{more}}}}}"
        return [each["args"]["lr"] for each in settings(project, sweep)]

    rates = drawn(200)
    assert all(1e-6 <= rate <= 1e-2 for rate in rates)
    assert 0.4 < sum(rate < 1e-4 for rate in rates) / len(rates) < 0.6
    assert drawn(5, ", args.depth: {integer: [1, 3]}, args.kind: [a, b]") == rates[:5]
    assert drawn(5, ", seed: 1") != rates[:5]


def test_a_sweeps_hours_are_divided_among_its_runs(project):
    assert {each["budget"]["gpu_hours"] for each in settings(project, "{seeds: 4, gpu_hours: 10}")} == {2.5}


TEN = list(range(10))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"sweep: {{grid: {{{', '.join(f'args.a{n}: {TEN}' for n in range(12))}}}}}", "the most is 10,000"),
        ("sweep: {grid: {args.lr: 1}}", "no list of values"),
        ("sweep: {gird: {args.lr: [1]}}", "did you mean grid?"),
        ("sweep: {grid: {resources.node: [1, 2]}}", "did you mean nodes?"),
        ("sweep: {grid: {resources.nodes: [1, many]}}", "whole number"),
        ("sweep: {grid: {cluster: [a, b]}}", "share their cluster"),
        ("sweep: {grid: {args.seed: [1]}, seeds: 2}", "varies args.seed twice"),
        ("sweep: {random: {args.lr: {uniform: [0, 1]}}}", "needs a count"),
        ("sweep: {random: {count: 2, args.lr: {log_uniform: [0, 1]}}}", "cannot start at 0"),
        ("sweep: {random: {count: 2, args.lr: {unifrom: [0, 1]}}}", "did you mean uniform?"),
        ("sweep: {seeds: 2, halving: true}", "needs a metric"),
        ("sweep: {}", "varies nothing"),
        ("stages: {a: {after: b}, b: {after: a}}", "wait for each other"),
        ("stages: {a: {}, sft: {after: aa}}", "there is no stage aa"),
        ("stages: {a: {}, b: {args: ['${stages.a.modle}']}}", "did you mean stages.a.model?"),
        ("stages: {a: {extends: exp.yaml}}", "goes in a circle"),
        ("stages: [a, b]", "must be a mapping"),
        ("stages: {a: {sweep: {seeds: 2}}}", "cannot hold sweep"),
    ],
)
def test_a_bad_sweep_or_pipeline_is_refused_at_its_line(project, text, words):
    project.script("", text)
    problem = project.problems(check=False)[0]
    assert problem.startswith("exp.yaml:2: ")
    assert words in problem
    assert not project.home.exists()


def test_a_stage_has_the_shared_keys_its_own_and_then_the_command_lines(project):
    project.write("more.yaml", "resources: {nodes: 3}")
    project.script(
        "", "resources: {nodes: 2, time: 1h}\nstages: {b: {after: a, extends: more.yaml}, a: {resources: {time: 2h}}}"
    )

    def shapes(*overrides):
        plans = jobctl.plan("exp.yaml", overrides, check=False)
        return [(each.experiment["name"], *map(each.experiment["resources"].get, ("nodes", "time"))) for each in plans]

    assert shapes() == [("exp-a", 2, "02:00:00"), ("exp-b", 3, "01:00:00")]
    assert shapes("stages.b.resources.time=5h", "resources.time=4h") == [
        ("exp-a", 2, "04:00:00"),
        ("exp-b", 3, "05:00:00"),
    ]


@given(
    st.lists(st.lists(st.sampled_from([0.1, 0.2, 0.3, 0.5, 0.8, math.nan]), min_size=3, max_size=3), max_size=12),
    st.integers(2, 4),
    st.booleans(),
)
def test_halving_stops_the_runs_that_optuna_prunes(curves, factor, higher):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=factor)
    study = optuna.create_study(direction="maximize" if higher else "minimize", pruner=pruner)
    seen = {step: [] for step in rungs.up_to(2 * factor**2, {"min_steps": 2, "factor": factor})}
    for curve in curves:
        trial = study.ask()
        for step, score in zip(seen, curve, strict=True):
            trial.report(score, step)
            pruned = trial.should_prune()
            assert rungs.survives(score, seen[step], factor, higher) != pruned
            seen[step] += [] if math.isnan(score) else [score]
            if pruned:
                break
        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
