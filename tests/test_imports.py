import graphlib

import grimp


def test_no_modules_import_each_other_even_for_types_or_inside_a_function():
    graph = grimp.build_graph("jobctl", cache_dir=None)
    # The package itself only lists the public names, and loads each on first use.
    modules = graph.modules - {"jobctl"}
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == modules


def test_status_with_a_profile_does_without_pydantic(project, monkeypatch):
    monkeypatch.setenv("JOBCTL_CLUSTER", str(project.write("profile.yaml", "device: cpu")))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = project.cli("status").stderr
    assert "jobctl.login.config.hosts" in imported and "pydantic" not in imported
