"""What runs under a program's own Python keeps to Python 3.9. A longer test in tests/ranks/hook runs it there."""

import importlib.util
import subprocess
import sys

import grimp

PACKAGES = ("jobctl.ranks.hook", "jobctl.ranks.session", "jobctl.ranks.starter")
MODULES = ("jobctl.ranks.worker.evaluation.benchmarks", "jobctl.ranks.worker.evaluation.results")


def test_what_runs_there_imports_nothing_with_newer_syntax_or_annotations():
    graph = grimp.build_graph("jobctl", exclude_type_checking_imports=True, cache_dir=None)
    modules = set()
    for package in PACKAGES:
        modules |= graph.find_descendants(package)
        modules |= graph.find_upstream_modules(package, as_package=True)
    for module in MODULES:
        modules |= {module, *graph.find_upstream_modules(module)}
    assert "jobctl.core.store.protocol" in modules
    paths = [importlib.util.find_spec(module).origin for module in modules]
    options = ["--isolated", "--no-cache", "--target-version=py39", "--select=FA102", "--output-format=concise"]
    checked = subprocess.run([sys.executable, "-m", "ruff", "check", *options, *paths], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
