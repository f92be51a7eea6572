"""A launch that only merges the adapter of a run that has completed."""

from collections.abc import Callable

from jobctl.runs import attempts, checkpoints
from jobctl.session.participant import Participant
from jobctl.worker import devices
from jobctl.worker.tasks.base import Task


def merge(task_class: Callable[[Participant], Task], participant: Participant) -> None:
    step = participant.spec.merged_step
    assert step is not None
    participant.eval_step = step  # the task then reads that checkpoint, and sets up no training
    task = task_class(participant)
    task.read_inputs()
    task.merge(checkpoints.path(participant.run, step))
    print(f"merged the adapter of step {step}")
    attempts.mark_done(participant.run, participant.launch)
    devices.tear_down()
