"""Why a run fails. A new cause is a new row; a line takes the first row that it matches."""

from enum import Enum
from typing import NamedTuple

from jobctl.core.store.attempts import Diagnosis


class Kind(Enum):
    ROOT = "explains a failure by itself"
    ENDING = "SLURM ended the job, and errors that follow are its effects"
    ECHO = "what the other ranks print when one is gone; a cause only if there is no other"


class Cause(NamedTuple):
    kind: Kind
    transient: bool  # another try may well succeed
    summary: str
    advice: str
    signs: tuple[str, ...] = ()  # regular expressions, free of digits, which a repeated line is stripped of


CAUSES = {
    "gpu_hardware": Cause(
        Kind.ROOT,
        True,
        "a GPU has a hardware fault",
        "report the node to your administrators, and keep off it with resources.exclude",
        (
            r"uncorrectable (ECC|NVLink) error",
            r"CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE",
            r"fallen off the bus",
            r"NVRM: Xid.*(DBE|ECC|NVLink|GSP|[Uu]ncontained|Row Remap)",
            r"Unable to determine the device handle for GPU",
            r"GPU (is lost|requires reset)",
            r"over nvlink or a hardware error",
            r"device(\(s\)|s)? (is/are|is|are) busy or unavailable",
        ),
    ),
    "gpu_oom": Cause(
        Kind.ROOT,
        False,
        "a GPU ran out of memory",
        "lower training.per_device_train_batch_size or max_length, or use deepspeed: zero3 or zero3_offload",
        (
            r"(Error|what\(\)): +(CUDA|HIP)( error:)? out of memory",
            r"torch\.(cuda\.)?OutOfMemoryError",
            r"CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY",
            r"Cuda failure \d* ?'out of memory'",
        ),
    ),
    "host_oom": Cause(
        Kind.ROOT,
        False,
        "the job ran out of main memory",
        "raise resources.memory, or use fewer data-loader workers and less offload",
        (
            r"oom[-_]kill event",
            r"tasks? [\d,-]*: Out Of Memory",
            r"[Ee]xceeded (job|step) memory limit|exceeded (virtual )?memory limit",
            r"DefaultCPUAllocator: (can't allocate|not enough) memory",
            r"\b(_Array|Arrow)?MemoryError(:|$)",
            r"Error: .*Cannot allocate memory",
            r"DataLoader worker .* killed by signal: (Killed|Bus error)",
        ),
    ),
    "disk_full": Cause(
        Kind.ROOT,
        False,
        "a disk or quota is full",
        "free some space or set training.save_total_limit, then `jobctl resume`; the last checkpoint is intact",
        (
            r"No space left on device|[Qq]uota exceeded|Not enough disk space",
            r"PytorchStreamWriter failed writing|unexpected pos \d* vs",
            r"File too large",
        ),
    ),
    "port_in_use": Cause(
        Kind.ROOT,
        True,
        "the port for the ranks to meet on is taken",
        "do not set MASTER_PORT yourself; jobctl reserves a free one for each attempt",
        (r"[Aa]ddress already in use|EADDRINUSE",),
    ),
    "cuda_mismatch": Cause(
        Kind.ROOT,
        False,
        "torch, CUDA and the GPU's driver do not fit together",
        "load the CUDA module that torch was built for in the profile's setup, or install a matching torch",
        (
            r"CUDAMismatchException|Installed CUDA version .* does not match",
            r"detected CUDA version .* mismatches",
            r"NVIDIA driver on your system is too old|driver version is insufficient|Found no NVIDIA driver",
            r"no kernel image is available|Torch not compiled with CUDA",
            r"unsupported (display driver / cuda driver combination|toolchain)",
            r"Error: .*lib(cu|nv|nccl)\w*\.so.*(cannot open shared object|undefined symbol)",
            r"ImportError: .*(cuda|flash_attn).*undefined symbol",
        ),
    ),
    "extension_build": Cause(
        Kind.ROOT,
        False,
        "a DeepSpeed or torch extension could not be compiled",
        "load a compiler and the CUDA toolkit in the profile's setup, and install ninja",
        (
            r"Error building extension|Ninja is required to|Unable to JIT load",
            r"CUDA_HOME (does not exist|environment variable is not set)",
            r"Error: .*torch_extensions.*cannot open shared object",
            r"Failed to find C compiler",
        ),
    ),
    "missing_module": Cause(
        Kind.ROOT,
        False,
        "a Python package is missing in the job",
        "install it for the job's Python, or point the profile's python at the right environment",
        (r"\b(ModuleNotFoundError|ImportError|PackageNotFoundError): ",),
    ),
    "hub_auth": Cause(
        Kind.ROOT,
        False,
        "the Hugging Face hub has no such repository, or denies access to it",
        "check the name and revision, accept the licence on the hub, and export HF_TOKEN before submitting",
        (
            r"(GatedRepo|RepositoryNotFound|RevisionNotFound|DatasetNotFound|LocalTokenNotFound)Error",
            r"access (a )?gated repo|is not a valid model identifier|Invalid user token",
            r"Client Error.*(Unauthorized|Forbidden).*huggingface",
        ),
    ),
    "hub_busy": Cause(
        Kind.ROOT,
        True,
        "the Hugging Face hub is overloaded, or limits your requests",
        "`jobctl prefetch` downloads the model and data beforehand",
        (r"HTTP\w*Error.*(Too Many Requests|Service (Temporarily )?Unavailable|Bad Gateway|Gateway Time-?out)",),
    ),
    "file_system": Cause(
        Kind.ROOT,
        True,
        "a file system did not answer",
        "tell your administrators if it goes on; `jobctl resume` goes on from the last checkpoint",
        (r"Stale (NFS )?file handle|Input/output error|Transport endpoint is not connected|endpoint shutdown",),
    ),
    "hub_offline": Cause(
        Kind.ROOT,
        False,
        "the node cannot reach the Hugging Face hub",
        "download the model and data on the login node with `hf download`, and set env.HF_HUB_OFFLINE: 1",
        (
            r"We couldn't connect to '",
            r"Couldn't reach .*Hub|LocalEntryNotFoundError|OfflineModeIsEnabled",
            r"Error.*host='huggingface\.co'",
        ),
    ),
    "loss_diverged": Cause(
        Kind.ROOT,
        False,
        "the loss is no longer a number",
        "`jobctl resume RUN training.learning_rate=…` with a lower rate; prefer bf16 to fp16",
        (
            r"loss scale already at minimum|Minimum loss scale reached",
            r"Error: .*(\b[Ll]oss\b.*\b(NaN|nan|inf)\b|\b(NaN|nan)\b.*\b(loss|grad))",
            r"(?<![a-z_])loss'?\"?[:=] ?'?nan\b",
        ),
    ),
    "bad_checkpoint": Cause(
        Kind.ROOT,
        False,
        "a checkpoint is damaged or incomplete",
        "go on from an earlier one with `jobctl resume RUN --from-step N`",
        (
            r"PytorchStreamReader failed|Error while deserializing header|UnpicklingError",
            r"Can't find a valid checkpoint|No valid checkpoint found|failed to resume from checkpoint",
            r"FileNotFoundError.*checkpoint-\d*/",
        ),
    ),
    "config_mismatch": Cause(
        Kind.ROOT,
        False,
        "the settings contradict each other, the model or the checkpoint",
        "correct the setting that the message names",
        (
            r"DeepSpeed config values that mismatch|Check batch related parameters",
            r"checkpoint being loaded used a DP|Error\(s\) in loading state_dict|size mismatch for ",
            r"(Config|Arguments)\.__init__\(\) got an unexpected keyword",
            r"doesn't support bf\d*|invalid device ordinal|Duplicate GPU detected",
            r"chat_template is not set",
            r"Unable to satisfy cpu bind request|CPU binding outside of job step allocation",
        ),
    ),
    "bad_data": Cause(
        Kind.ROOT,
        False,
        "the data could not be read",
        "mend the record that the message names",
        (
            r"DatasetGeneration(Cast)?Error|ArrowInvalid|JSON parse error|pandas\.errors\.ParserError",
            r"\b(JSONDecodeError|UnicodeDecodeError): ",
            r"Error: .*Column .* (not in the dataset|doesn't exist)",
        ),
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
        (r"DUE TO NODE FAILURE|error: Node failure on|Task launch for .* failed on node",),
    ),
    "time_limit": Cause(
        Kind.ENDING,
        True,
        "the job reached its time limit",
        "raise resources.time; a script goes on across limits if it saves through jobctl.join()",
        (r"DUE TO TIME LIMIT",),
    ),
    "preempted": Cause(
        Kind.ENDING,
        True,
        "the job was preempted",
        "nothing is wrong with the experiment; `jobctl resume` goes on from the last checkpoint",
        (r"DUE TO PREEMPTION",),
    ),
    "rendezvous": Cause(
        Kind.ECHO,
        True,
        "the ranks could not find each other at the start",
        "check that every node can reach the first by its name, and that every rank got as far as starting",
        (
            r"Rendezvous(Connection|Timeout)Error|DistStoreError|waiting for clients",
            r"client socket has (timed out|failed to connect)|store based barrier",
            r"Error: Socket Timeout|connectFullMesh failed",
        ),
    ),
    "nccl_timeout": Cause(
        Kind.ECHO,
        True,
        "a collective operation timed out, so some rank fell behind or took another path",
        "look at the rank that did not report it; if one rank works alone for long, raise training.ddp_timeout",
        (
            r"Watchdog caught collective operation timeout|watchdog got stuck",
            r"Timed out waiting \d*ms for (recv|send)",
        ),
    ),
    "network": Cause(
        Kind.ECHO,
        True,
        "the connection between ranks broke",
        "set env.NCCL_DEBUG: INFO, and check NCCL_SOCKET_IFNAME and NCCL_IB_HCA in the profile",
        (
            r"nccl(Remote|System|Internal)Error|NCCL error|NCCL communicator was aborted|DistNetworkError",
            r"NET/IB ?: Got completion|Connection (closed|reset) by (remote )?peer",
            r"Error: .*(gloo/transport|Network is unreachable|No route to host|Connection (refused|timed out))",
        ),
    ),
    "user_code": Cause(
        Kind.ROOT,
        False,
        "the program failed",
        "mend the code or the setting, then `jobctl resume RUN --new-code`, or submit again",
    ),
    "no_gpus": Cause(Kind.ROOT, True, "SLURM gave the job none of its GPUs", "tell your administrators"),
    "input_changed": Cause(
        Kind.ROOT,
        False,
        "an input has changed since it was submitted",
        "put it back, or take it as it is now with `jobctl resume RUN --force`",
    ),
    "unknown": Cause(Kind.ROOT, True, "the cause is not in the logs", "read the logs of every rank"),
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
