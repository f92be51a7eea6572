"""Why a job fails. The messages that show each cause are in `signs/`."""

from enum import Enum
from typing import NamedTuple

from jobctl.core.store.attempts import Diagnosis


class Kind(Enum):
    ROOT = "explains a failure by itself"
    ENDING = "SLURM ended the job, and errors that follow are its effects"
    SIGNAL = "how a process died; a cause only if no error explains it"
    ECHO = "what the other ranks print when one is gone; a cause only if there is no other"


class Cause(NamedTuple):
    kind: Kind
    transient: bool  # another try may well succeed
    summary: str
    advice: str  # for a run of jobctl's
    log_advice: str = ""  # for any other job, if `advice` names jobctl's keys or commands


CAUSES = {
    "gpu_hardware": Cause(
        Kind.ROOT,
        True,
        "a GPU has a hardware fault",
        "report the node to your administrators, and keep off it with resources.exclude",
        "report the node to your administrators, and keep off it with --exclude",
    ),
    "gpu_oom": Cause(
        Kind.ROOT,
        False,
        "a GPU ran out of memory",
        "lower training.per_device_train_batch_size or max_length, or use deepspeed: zero3 or zero3_offload",
        "lower the batch size or the sequence length, or turn on gradient checkpointing; if the model itself is too "
        "large, shard it over more GPUs (ZeRO-3, FSDP) or use LoRA; check that no other process holds the GPU",
    ),
    "host_oom": Cause(
        Kind.ROOT,
        False,
        "the job ran out of main memory",
        "raise resources.memory, or use fewer data-loader workers and less offload",
        "ask for more with --mem, or hold less in memory: fewer data-loader workers, less offload, less data at once",
    ),
    "shared_memory": Cause(
        Kind.ROOT,
        False,
        "shared memory (/dev/shm) is too small",
        "use fewer data-loader workers, or raise resources.memory; in a container, mount the node's /dev/shm",
        "enlarge /dev/shm (--shm-size or --ipc=host for a container, --mem under SLURM), clear what old jobs left "
        "there, or use fewer data-loader workers",
    ),
    "locked_memory": Cause(
        Kind.ROOT,
        False,
        "InfiniBand could not lock the memory that it needs",
        "put `ulimit -l unlimited` in the profile's setup; if that is refused, ask your administrators",
        "raise the limit on locked memory with `ulimit -l unlimited`, before sbatch and in the job "
        "(--ulimit memlock=-1 for a container); if that is refused, ask your administrators",
    ),
    "process_limit": Cause(
        Kind.ROOT,
        False,
        "a process reached its limit on open files or threads",
        "raise `ulimit -n` or `ulimit -u` in the job, or use fewer data-loader workers",
    ),
    "disk_full": Cause(
        Kind.ROOT,
        False,
        "a disk or quota is full",
        "free some space or set training.save_total_limit, then `jobctl resume`; the last checkpoint is intact",
        "free some space, or put what was being written on a larger disk: the checkpoints, or the caches "
        "(HF_HOME, HF_DATASETS_CACHE, TMPDIR); a quota may also count files",
    ),
    "port_in_use": Cause(
        Kind.ROOT,
        True,
        "the port for the ranks to meet on is taken",
        "do not set MASTER_PORT yourself; jobctl reserves a free one for each attempt",
        "give each job a port of its own (MASTER_PORT, --master_port or --main_process_port), start only one launcher "
        "on each node, and end what an earlier run left behind",
    ),
    "cuda_mismatch": Cause(
        Kind.ROOT,
        False,
        "torch, CUDA and the GPU's driver do not fit together",
        "load the CUDA module that torch was built for in the profile's setup, or install a matching torch",
        "load the CUDA version that torch was built for (torch.version.cuda), or install a torch that matches it",
    ),
    "version_mismatch": Cause(
        Kind.ROOT,
        False,
        "a library was built or written for another version of a library that it uses",
        "install versions that belong together; `pip check` lists the conflicts that the packages declare",
    ),
    "extension_build": Cause(
        Kind.ROOT,
        False,
        "a DeepSpeed or torch extension could not be compiled",
        "load a compiler and the CUDA toolkit in the profile's setup, and install ninja",
        "the compiler's own error says more; the job needs ninja, a C++ compiler that its CUDA supports, and "
        "CUDA_HOME set to the toolkit that torch was built for; then clear ~/.cache/torch_extensions",
    ),
    "missing_module": Cause(
        Kind.ROOT,
        False,
        "a Python package is missing in the job",
        "install it for the job's Python, or point the profile's python at the right environment",
        "install it for the Python that the job runs, or activate the right environment in the batch script",
    ),
    "hub_auth": Cause(
        Kind.ROOT,
        False,
        "the Hugging Face hub has no such repository, or denies access to it",
        "check the name and revision, accept the licence on the hub, and export HF_TOKEN before submitting",
    ),
    "hub_busy": Cause(
        Kind.ROOT,
        True,
        "the Hugging Face hub is overloaded, or limits your requests",
        "`jobctl prefetch` downloads the model and data beforehand",
        "try again later with HF_TOKEN set, or download once with `hf download` and run with HF_HUB_OFFLINE=1",
    ),
    "file_system": Cause(
        Kind.ROOT,
        True,
        "a file system did not answer",
        "tell your administrators if it goes on; `jobctl resume` goes on from the last checkpoint",
        "check that the disk is mounted and not full, and try again; tell your administrators if it goes on",
    ),
    "hub_offline": Cause(
        Kind.ROOT,
        False,
        "the node cannot reach the Hugging Face hub",
        "download the model and data on the login node with `hf download`, and set env.HF_HUB_OFFLINE: 1",
        "download the model and data beforehand with `hf download`, and run with HF_HUB_OFFLINE=1; if the node should "
        "be online, check the proxy, HF_ENDPOINT and HF_HUB_OFFLINE; if you meant a folder, check its path",
    ),
    "loss_diverged": Cause(
        Kind.ROOT,
        False,
        "the loss is no longer a number",
        "`jobctl resume RUN training.learning_rate=…` with a lower rate; prefer bf16 to fp16",
        "train in bf16 or fp32 instead of fp16, lower the learning rate, and check for batches with no label to learn",
    ),
    "precision": Cause(
        Kind.ROOT,
        False,
        "tensors have a type that the operation cannot take",
        "give the model and its inputs one dtype, or run the forward pass under torch.autocast",
    ),
    "index_out_of_range": Cause(
        Kind.ROOT,
        False,
        "a token id, a position or a label is out of range",
        "check that labels are below the number of classes, token ids below the embedding's size (resize it after "
        "adding tokens), and inputs within the model's length; one batch on the CPU shows which it is",
    ),
    "cuda_error": Cause(
        Kind.ROOT,
        False,
        "a call of CUDA failed, and does not say why",
        "run again with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to see the real place; the usual causes are an index or "
        "shape that is wrong, a nearly full GPU, and libraries built for another CUDA; if one node alone does it, "
        "report that node",
    ),
    "gpu_assignment": Cause(
        Kind.ROOT,
        False,
        "the ranks do not each have a GPU of their own",
        "start one rank for each GPU that the job has, and leave CUDA_VISIBLE_DEVICES as SLURM set it",
    ),
    "ddp": Cause(
        Kind.ROOT,
        False,
        "the program does something that distributed training does not allow",
        "have every rank build the same model and take the same steps; TORCH_DISTRIBUTED_DEBUG=DETAIL shows more",
    ),
    "nccl_setup": Cause(
        Kind.ROOT,
        False,
        "NCCL's settings do not suit the nodes",
        "run with NCCL_DEBUG=INFO, and correct the NCCL_ variable that its first warning points to",
    ),
    "tokenizer": Cause(
        Kind.ROOT,
        False,
        "the tokenizer cannot be loaded, or lacks what is asked of it",
        "load the tokenizer that belongs to the model, and give it a padding token and a chat template",
    ),
    "bad_checkpoint": Cause(
        Kind.ROOT,
        False,
        "a checkpoint is damaged or incomplete",
        "go on from an earlier one with `jobctl resume RUN --from-step N`",
        "if its save was cut short, resume from an earlier one; if it was downloaded or copied, fetch it again "
        "(a clone without git-lfs holds only pointers)",
    ),
    "config_mismatch": Cause(
        Kind.ROOT,
        False,
        "the settings contradict each other, the model or the checkpoint",
        "correct the setting that the message names",
    ),
    "bad_data": Cause(Kind.ROOT, False, "the data could not be read", "mend the record that the message names"),
    "slurm_refused": Cause(
        Kind.ROOT,
        False,
        "SLURM refused the request",
        "compare the options of sbatch or srun with your site's guide; `sbatch --test-only` tries them",
    ),
    "slurm_busy": Cause(
        Kind.ROOT,
        True,
        "SLURM's controller is overloaded or out of reach",
        "look in `squeue`, since the job may have been queued, and try again later; submit many jobs slowly or as an "
        "array; if `scontrol ping` keeps failing, tell your administrators",
    ),
    "hang": Cause(
        Kind.ROOT,
        True,
        "training stopped making progress",
        "read the stalled rank's stack; if it was only slow, raise recovery.hang_timeout",
    ),
    "node_failure": Cause(
        Kind.ENDING,
        True,
        "a node failed",
        "nothing is wrong with the experiment; `jobctl resume` goes on from the last checkpoint",
        "submit again from the last checkpoint, with --exclude for that node, and tell your administrators",
    ),
    "time_limit": Cause(
        Kind.ENDING,
        True,
        "the job reached its time limit",
        "raise resources.time; a script goes on across limits if it saves through jobctl.join()",
        "raise --time, or save checkpoints and resume from them in the next job",
    ),
    "preempted": Cause(
        Kind.ENDING,
        True,
        "the job was preempted",
        "nothing is wrong with the experiment; `jobctl resume` goes on from the last checkpoint",
        "save checkpoints and submit with --requeue, or use a partition or QOS that is not preempted",
    ),
    "cancelled": Cause(
        Kind.ENDING,
        False,
        "the job was cancelled, as by scancel",
        "`sacct -j JOB -o State%30` says by whom; if it was not you, ask your administrators",
    ),
    "killed": Cause(
        Kind.SIGNAL,
        True,
        "a process was ended from outside, by a signal",
        "find out who sent it; `sacct -j JOB -o State%30,MaxRSS,ReqMem` shows whether it was SLURM",
    ),
    "crashed": Cause(
        Kind.SIGNAL,
        True,
        "native code crashed",
        "PYTHONFAULTHANDLER=1 shows in which library; install a version of it that was built for this torch and CUDA",
    ),
    "rendezvous": Cause(
        Kind.ECHO,
        True,
        "the ranks could not find each other at the start",
        "check that every node can reach the first by its name, and that every rank got as far as starting",
        "check that every node has the same MASTER_ADDR and port and can reach them (name, firewall), and that as many "
        "nodes and ranks started as the launcher expects, each with a number of its own",
    ),
    "nccl_timeout": Cause(
        Kind.ECHO,
        True,
        "a collective operation timed out, so some rank fell behind or took another path",
        "look at the rank that did not report it; if one rank works alone for long, raise training.ddp_timeout",
        "have every rank run the same number of batches and collectives; if one works alone for long (preparing data, "
        "saving), raise the timeout (ddp_timeout, or init_process_group's); if the very first collective hangs, try "
        "NCCL_P2P_DISABLE=1 and check NCCL_SOCKET_IFNAME",
    ),
    "nccl_error": Cause(
        Kind.ECHO,
        True,
        "a call of CUDA failed inside NCCL, which is not a fault of the network",
        "NCCL_DEBUG=INFO shows the call; check that the driver is new enough for the CUDA of torch and NCCL, that each "
        "rank has a GPU of its own with memory to spare, and whether NCCL_P2P_DISABLE=1 helps",
    ),
    "network": Cause(
        Kind.ECHO,
        True,
        "the connection between ranks broke",
        "set env.NCCL_DEBUG: INFO, and check NCCL_SOCKET_IFNAME and NCCL_IB_HCA in the profile",
        "look for a rank that died first; if none did, run with NCCL_DEBUG=INFO, set NCCL_SOCKET_IFNAME (or "
        "GLOO_SOCKET_IFNAME) to the interface between the nodes, and check the firewall",
    ),
    "user_code": Cause(
        Kind.ROOT,
        False,
        "the program failed",
        "mend the code or the setting, then `jobctl resume RUN --new-code`, or submit again",
        "jobctl does not know this error; start from its message and the last lines of its traceback",
    ),
    "no_gpus": Cause(Kind.ROOT, True, "SLURM gave the job none of its GPUs", "tell your administrators"),
    "input_changed": Cause(
        Kind.ROOT,
        False,
        "an input has changed since it was submitted",
        "put it back, or take it as it is now with `jobctl resume RUN --force`",
    ),
    "unknown": Cause(
        Kind.ROOT,
        True,
        "the cause is not in the logs",
        "read the logs of every rank",
        "read the job's other logs, such as its --error file, and ask `sacct -j JOB -o State%30,ExitCode,MaxRSS`",
    ),
}


def diagnose(
    cause: str,
    summary: str | None = None,
    *,
    advice: str | None = None,
    evidence: list[str] | None = None,
    rank: int | None = None,
    node: str | None = None,
) -> Diagnosis:
    row = CAUSES[cause]
    return Diagnosis(cause, summary or row.summary, advice or row.advice, evidence or [], rank, node)


def advice_for_any_job(cause: str) -> str:
    """Advice that needs no experiment file."""
    row = CAUSES[cause]
    return row.log_advice or row.advice
