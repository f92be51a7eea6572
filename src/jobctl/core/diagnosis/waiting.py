"""SLURM's reasons for a wait, in plain words. The first pattern that matches is taken."""

import re

from jobctl.core.store.attempts import Diagnosis

_PATIENCE = "nothing is wrong; fewer GPUs or a shorter resources.time would start sooner"
_REASONS = (
    (r"None|^$", "SLURM has not looked at it yet", "nothing is wrong"),
    (r"Resources", "it is next, once enough GPUs are free", _PATIENCE),
    (r"Priority", "jobs of higher priority are ahead", _PATIENCE),
    (r"BeginTime", "it may not start yet", "a requeued job is held briefly, and --begin holds one too"),
    (r"DependencyNever", "a job that it depends on failed, so it will never start", "cancel it"),
    (r"Dependency", "it follows another job", "nothing is wrong"),
    (
        r"PartitionTimeLimit|MaxWall",
        "it asks for more time than is allowed, so it will never start",
        "cancel it and lower resources.time; a run saves and continues at each limit",
    ),
    (
        r"PartitionNodeLimit|PartitionConfig|BadConstraints|Max\w*PerJob|MinGRES|QOSMin",
        "it asks for a size that is not allowed, so it will never start",
        "cancel it, and compare resources with `sinfo` and `sacctmgr show qos`",
    ),
    (r"Partition(Down|Inactive)", "its partition is closed", "wait, or choose another resources.partition"),
    (
        r"ReqNodeNotAvail|Reserv|Nodes required|NodeDown",
        "the nodes are down or reserved",
        "before maintenance, a resources.time that ends in time lets it start",
    ),
    (r"launch.failed", "a node could not start it, so it is held", "`jobctl wait` releases it, up to three times"),
    (r"[Hh]eld|Hold", "it is held", "`scontrol release JOB`, or ask your administrators"),
    (r"Grp\w*(?<!Run)Min|GrpWall", "the account's hours are used up", "ask for more, or use another account"),
    (r"Invalid|NotAllowed", "its account or QOS is not valid here", "cancel it; check resources.account and qos"),
    (r"QOS|Assoc|Max", "you or your account are at a limit", "it starts when other jobs of yours or the lab's end"),
)


def explain(reason: str) -> Diagnosis:
    """The cause is SLURM's own word for it."""
    evidence = [f"squeue gives the reason {reason}"]
    for pattern, summary, advice in _REASONS:
        if re.search(pattern, reason):
            return Diagnosis(reason or "None", summary, advice, evidence)
    return Diagnosis(reason, "SLURM holds it back", "see JOB REASON CODES in `man squeue`", evidence)
