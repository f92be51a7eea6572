"""jobs/lr-search.yaml with successive halving, against the same sixteen runs trained to their end."""

import sys

from harness import Sandbox, copy_example_project, verdict, workplace

import jobctl

MOST_SHARE = 0.4


def sweep(*overrides: str) -> jobctl.Comparison:
    group = jobctl.submit("lr-search.yaml", overrides, anew=True).group
    jobctl.wait_all(group.id)
    comparison = jobctl.compare(group.id)
    for run in comparison.runs:
        print(f"  {run.settings['training.learning_rate']:<8g} step {run.step:<4} loss {run.score}", flush=True)
    return comparison


def total_steps(comparison: jobctl.Comparison) -> int:
    return sum(run.step for run in comparison.runs)


def main() -> bool:
    with Sandbox.started(), workplace():
        copy_example_project()
        print("the full grid")
        full = sweep("sweep.halving=false")
        print("halving")
        halved = sweep()
    for name, comparison in (("the full grid", full), ("halving", halved)):
        winner = comparison.runs[0].settings
        print(f"{name}: {total_steps(comparison)} steps, {comparison.gpu_hours:.4f} GPU-hours, winner {winner}")
    share = total_steps(halved) / total_steps(full)
    met = halved.runs[0].settings == full.runs[0].settings and share <= MOST_SHARE
    print(f"{share:.0%} of the steps, {halved.gpu_hours / full.gpu_hours:.0%} of the GPU-hours; {verdict(met)}")
    return met


if __name__ == "__main__":
    sys.exit(not main())
