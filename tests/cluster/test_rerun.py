import shutil

import pytest
from weights import largest_difference

from jobctl import diff, rerun

SETTINGS = """
    training: {learning_rate: 3e-3, max_steps: 6, save_steps: 6, per_device_train_batch_size: 4}
    resources: {nodes: 2, gpus_per_node: 1, gpu_type: a100, time: 20m}
    evaluation: {slurm_eval: false}
    cluster: site.yaml
"""


@pytest.mark.full
def test_a_rerun_gives_identical_weights_after_the_checkout_is_deleted(slurm, project, tiny_model, monkeypatch):
    project.write("site.yaml", "device: cpu\nenv: {GLOO_SOCKET_IFNAME: lo}")
    project.sft(tiny_model, SETTINGS)
    first = project.finish(project.submit())
    monkeypatch.chdir(project.dir.parent)
    monkeypatch.delenv("JOBCTL_CLUSTER")
    shutil.rmtree(project.dir)

    second = project.finish(rerun(first.id)[0])

    assert second.job_id != first.job_id
    assert len(second.attempts[0].nodes) == 2
    assert largest_difference(first.model, second.model) == 0
    assert largest_difference(tiny_model, second.model) > 0
    differences = diff(first.id, second.id)
    assert (differences.settings, differences.code, differences.data, differences.same_weights) == ([], [], [], True)
