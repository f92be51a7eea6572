# ruff: noqa: E501  (log lines are as long as they are)
import tracemalloc

import pytest

import jobctl
from jobctl.core.diagnosis.causes import CAUSES

HARMLESS = """\
[W1225 10:00:00.1 socket.cpp:697] [c10d] The client socket has failed to connect to [n1]:29500 (errno: 97).
[W1225 10:00:00.2 socket.cpp:464] [c10d] The server socket has failed to bind to [::]:29500 (errno: 98 - Address already in use).
n1:11:11 [0] NCCL INFO NET/Plugin : dlerror=libnccl-net.so: cannot open shared object file
 [WARNING]  async_io requires the dev libaio .so object and headers but these were not found.
UserWarning: could not load flash_attn: ModuleNotFoundError: No module named 'flash_attn'
'(ReadTimeoutError("HTTPSConnectionPool(host='huggingface.co', port=443)"))' thrown while requesting. Retrying in 1s
Exception ignored in: <function Pool.__del__>
Traceback (most recent call last):
  File "pool.py", line 271, in __del__
    self._change_notifier.put(None)
AttributeError: 'NoneType' object has no attribute 'dumps'
{'loss': 1.2, 'grad_norm': nan, 'error_rate': 0.1, 'topic': 'financial'}
"""
ECHOES = """\
[rank0]: Traceback (most recent call last):
[rank0]:   File "engine.py", line 9, in step
[rank0]:     work.wait()
[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4242
[rank1]:[E1225 10:30:00.0 ProcessGroupNCCL.cpp:607] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8)
"""
AFTERWARDS = """\
Traceback (most recent call last):
  File "api.py", line 2, in launch_agent
    raise ChildFailedError(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
srun: error: n2: tasks 2-3: Exited with exit code 1
"""
ROOTS = [
    ("file_system", "OSError: [Errno 116] Stale file handle"),
    ("file_system", "OSError: [Errno 5] Input/output error: '/scratch/rows.arrow'"),
    ("hub_busy", "huggingface_hub.errors.HfHubHTTPError: Server error '503 Service Unavailable' for url 'x'"),
    ("gpu_hardware", "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
    ("gpu_oom", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."),
    ("gpu_oom", "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ("host_oom", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."),
    ("host_oom", "RuntimeError: [enforce fail at alloc_cpu.cpp:117] DefaultCPUAllocator: can't allocate memory"),
    ("port_in_use", "torch.distributed.DistNetworkError: The server socket has failed to listen. name: EADDRINUSE"),
    ("gpu_hardware", "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution"),
    ("disk_full", "OSError: [Errno 122] Disk quota exceeded"),
    ("disk_full", "RuntimeError: [enforce fail at inline_container.cc:595] . unexpected pos 704 vs 598"),
    ("missing_module", "ModuleNotFoundError: No module named 'trl'"),
    ("cuda_mismatch", "CUDAMismatchException: >- DeepSpeed Op Builder: Installed CUDA version 11.8 does not match the"),
    ("cuda_mismatch", "ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory"),
    ("extension_build", "RuntimeError: Error building extension 'cpu_adam'"),
    ("hub_offline", "OSError: We couldn't connect to 'https://huggingface.co' to load the files"),
    ("hub_auth", "OSError: You are trying to access a gated repo."),
    ("loss_diverged", "Exception: Current loss scale already at minimum - cannot decrease scale anymore."),
    (
        "bad_checkpoint",
        "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory",
    ),
    (
        "config_mismatch",
        "ValueError: Please correct the following DeepSpeed config values that mismatch TrainingArguments",
    ),
    ("bad_data", "pyarrow.lib.ArrowInvalid: JSON parse error: Invalid value. in row 7"),
    ("user_code", "ZeroDivisionError: division by zero"),
    ("user_code", "AssertionError"),
]
ALONE = [
    ("host_oom", ECHOES + "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0."),
    ("host_oom", "[2026-12-25T10:00:00.000] error: Detected 2 oom_kill events in StepId=7.0."),
    (
        "node_failure",
        ECHOES + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-12-25T10:00:00 DUE TO NODE FAILURE, SEE",
    ),
    (
        "time_limit",
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-12-25T10:00:00 DUE TO TIME LIMIT ***\n" + ECHOES,
    ),
    ("preempted", ECHOES + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-12-25T10:00:00 DUE TO PREEMPTION ***"),
    (
        "nccl_timeout",
        ECHOES + "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-12-25T19:00:00 DUE TO TIME LIMIT ***",
    ),
    ("network", "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error"),
    (
        "rendezvous",
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
    ),
    ("loss_diverged", "{'loss': nan, 'epoch': 0.5}"),
    ("hang", "2026-12-25 10:00:00 jobctl: error [hang]: no progress for 15m while training"),
    ("unknown", "all is well"),
]


def why(project, text):
    path = project.dir / "slurm-7.out"
    path.write_bytes(text.encode() + b"\n\xff\xfe\n")
    return jobctl.why(path)


def raised_on_rank_3(line):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 12, in main', "    step()", line]
    return "".join(f"[rank3]: {each}\n" for each in lines)


@pytest.mark.parametrize(("cause", "line"), ROOTS)
def test_the_first_cause_is_found_whether_echoes_come_before_or_after(project, cause, line):
    for middle in (ECHOES + raised_on_rank_3(line), raised_on_rank_3(line) + ECHOES):
        found = why(project, HARMLESS + middle + AFTERWARDS)
        assert (found.cause, found.rank, found.node) == (cause, 3, "n2")
        assert 'File "train.py", line 12' in found.evidence[0]
        assert found.evidence[-1].endswith(line)


@pytest.mark.parametrize(("cause", "text"), ALONE, ids=[cause for cause, _ in ALONE])
def test_causes_that_no_rank_raises(project, cause, text):
    assert why(project, HARMLESS + text).cause == cause


def test_every_cause_has_a_case_here():
    assert {cause for cause, _ in ROOTS + ALONE} == set(CAUSES) - {"input_changed", "no_gpus"}  # which no log shows


def test_a_cause_deep_in_a_large_noisy_log_is_found_in_bounded_memory(project):
    noise = "".join(f"step {n} error: {n / 7}\r" for n in range(200_000))
    path = project.write("big.log", "")
    path.write_text(noise + "\n" + raised_on_rank_3("KeyError: 'x'") + ECHOES * 20_000 + "x" * 20_000_000)
    tracemalloc.start()
    found = jobctl.why(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.cause, found.summary) == ("user_code", "KeyError: 'x'")
    assert peak_bytes < 15_000_000
