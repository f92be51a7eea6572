"""The data store of a lone rank, without a job around it."""

from dataclasses import replace
from types import SimpleNamespace

from jobctl.core.data.forms import ModelTraits
from jobctl.core.store import spec as specs
from jobctl.core.store.run import FORMAT_VERSION, Identity, Run, current_user


def store_of(folder, sources, data, *, run_id="run", group=None, cpus=2, **fields):
    """Runs with one `folder` have one home. Use it within `ranks.alone()`."""
    from jobctl.ranks.worker.data.store import DataStore

    identity = Identity(FORMAT_VERSION, run_id, run_id, current_user(), 0, origin={"group": group})
    run = Run(folder / "home/runs" / run_id, identity)
    run.dir.mkdir(parents=True, exist_ok=True)
    spec = specs.blank(run_id)
    shape = replace(spec.train, srun={"cpus-per-task": str(cpus)})
    spec = replace(spec, **({"task": "sft", "train": shape, "train_data": sources, "data": data} | fields))
    context = SimpleNamespace(
        run=run,
        spec=spec,
        launch=1,
        rank=0,
        world_size=1,
        job_id=None,
        eval_step=None,
        node_dir=folder,
        log_dir=run.dir,
        journal=SimpleNamespace(pulse=lambda: None),
    )
    return DataStore(context, spec, SimpleNamespace(traits=ModelTraits(), fit=None))
