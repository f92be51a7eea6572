from pathlib import Path

import pytest

import jobctl
from jobctl.core.state import energy
from jobctl.core.store import attempts, files


def total(*uses):
    tally = energy.Tally()
    for use in uses:
        tally.add(use)
    return tally.total()


@pytest.mark.parametrize(
    ("gpu", "kwh"), [("a100", 0.3), ("NVIDIA A100-PCIE-40GB", 0.1875), ("NVIDIA H100 80GB HBM3", 0.525), ("l4", 0.054)]
)
def test_an_hour_without_a_counter_is_estimated_from_the_gpus_name(gpu, kwh):
    assert total(energy.use_of(3600, gpu, 0, 0, None)) == energy.Energy(*[pytest.approx(kwh)] * 2, 0, None)


@pytest.mark.parametrize("gpu", ["", "a1000", "a100_3g.20gb"])
def test_nothing_is_made_up_for_a_gpu_that_is_not_known(gpu):
    assert total(energy.use_of(3600, gpu, 0, 0, 400)) is None


def test_the_counter_covers_its_own_time_and_co2_needs_an_intensity_for_all():
    counted = energy.use_of(7200, "a100", 0.2 * 3.6e6, 3600, 400)
    assert str(total(counted)) == "0.5 kWh, 60% of it estimated; 0.2 kg CO₂e"
    others = [energy.use_of(3600, "a100", 0, 0, None), energy.use_of(3600, "", 0, 0, None)]
    assert (
        str(total(counted, *others)) == "0.8 kWh, 75% of it estimated; without 1.00 GPU-hours on GPUs of unknown power"
    )


def test_show_usage_and_the_model_card_give_the_same_energy(project):
    project.script("", "resources: {gpus: 2, gpu_type: a100}")
    project.write("site.yaml", "co2e_g_per_kwh: 500")
    run = project.finish(project.submit(local=True, cluster="site.yaml"))
    assert run.energy.kwh == run.energy.estimated_kwh == pytest.approx(0.3 * run.gpu_hours.total)

    counted = attempts.Usage(0, 1, 1, gpu_energy_j=2 * 3.6e6, gpu_energy_s=9999)
    files.write_json(Path(run.dir, "attempts/1/usage.json"), counted)
    assert jobctl.show(run.id).energy == jobctl.usage().energy == energy.Energy(2, 0, 0, 1)
    project.cli("export", "-o", "run.zip")
    (card,) = project.dir.glob("run*.md")
    for text in (project.cli("show").stdout, project.cli("usage").stdout, card.read_text()):
        assert "2 kWh; 1 kg CO₂e" in text
    jobctl.delete(run.id, yes=True)
    assert jobctl.usage().energy.kwh == 2
