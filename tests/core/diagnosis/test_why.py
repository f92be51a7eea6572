# ruff: noqa: E501  (log lines are as long as they are)
import textwrap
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
    ("shared_memory", "RuntimeError: unable to write to file </torch_1_2_3>: No space left on device (28)"),
    ("shared_memory", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that"),
    ("locked_memory", "DistBackendError: NCCL error: Call to ibv_create_cq failed with error Cannot allocate memory"),
    ("process_limit", "OSError: [Errno 24] Too many open files"),
    ("version_mismatch", "ImportError: /env/flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"),
    ("version_mismatch", "ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found (required by ops.so)"),
    ("version_mismatch", "ModuleNotFoundError: No module named 'transformers.deepspeed'"),
    ("precision", "RuntimeError: mat1 and mat2 must have the same dtype, but got Float and BFloat16"),
    ("index_out_of_range", "torch.AcceleratorError: CUDA error: device-side assert triggered"),
    ("cuda_error", "RuntimeError: CUDA error: an illegal memory access was encountered"),
    ("gpu_assignment", "torch.AcceleratorError: CUDA error: invalid device ordinal"),
    ("ddp", "RuntimeError: Expected to mark a variable ready only once. This error is caused by one of"),
    ("nccl_setup", "DistBackendError: NCCL error in: NCCLUtils.cpp:77, Bootstrap : no socket interface found"),
    ("tokenizer", "ValueError: Cannot handle batch sizes > 1 if no padding token is defined."),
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
    ("slurm_refused", "sbatch: error: Batch job submission failed: Invalid qos specification"),
    ("slurm_busy", "srun: error: Unable to allocate resources: Unable to contact slurm controller (connect failure)"),
    ("slurm_busy", "srun: error: Unable to confirm allocation for job 7: Connection reset by peer"),
    ("cancelled", "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-12-25T10:00:00 ***"),
    ("nccl_error", "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled cuda error"),
    ("killed", "/var/spool/slurmd/job7/slurm_script: line 9:  4242 Killed                  python train.py"),
    ("crashed", "srun: error: n2: task 3: Segmentation fault (core dumped)"),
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


@pytest.mark.parametrize(("cause", "line"), ROOTS)
def test_a_message_is_known_alone_and_wherever_a_terminal_has_wrapped_it(project, cause, line):
    assert why(project, line).cause == cause
    for width in (45, 60, 80):
        in_words = textwrap.fill(line, width)
        anywhere = "\n".join(line[start : start + width] for start in range(0, len(line), width))
        for wrapped in (in_words, anywhere):
            assert (
                why(project, f'  File "train.py", line 12, in main\n    step()\n{wrapped}\n{AFTERWARDS}').cause == cause
            )


def test_a_message_is_put_together_across_the_lines_of_other_ranks(project):
    text = """\
[rank1]: RuntimeError: DataLoader worker (pid 9) is killed by
[rank0]: step 4 of 9
[rank1]: signal: Bus error.
"""
    found = why(project, text + "step 5 of 9\n" * 100)
    assert (found.cause, found.rank) == ("shared_memory", 1)
    assert "step 4" not in "".join(found.evidence)


def test_an_error_written_into_another_ranks_stack_is_found(project):
    text = '  File "train.py", line 3, in mainValueErrorValueError: : Attempting to unscale FP16 gradients.'
    assert why(project, text).cause == "precision"


def launchers_report(code, *others):
    lines = [f"E1225 10:00:00 api.py:869] failed (exitcode: {code}) local_rank: 1 (pid: 9) of binary: python"]
    lines += [f"  exitcode  : {each} (pid: 8)" for each in (*others, code)]
    return "W1225 10:00:00 api.py:897] Sending process 8 closing signal SIGTERM\n" + "\n".join(lines) + "\n"


LOST_PEER = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer\n"
STEP_ENDED = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-12-25T10:00:00 ***\n"


@pytest.mark.parametrize(
    ("text", "cause", "words"),
    [
        (LOST_PEER + launchers_report(-9, -15) + AFTERWARDS, "killed", "main memory"),
        (launchers_report(-11, -9) + AFTERWARDS, "crashed", "signal 11"),
        ("[launch.py:322:sigkill_handler] ['python', 'a.py'] exits with return code = -7", "crashed", "/dev/shm"),
        ("srun: error: n1: task 0: Exited with exit code 137", "killed", "signal 9"),
        ("Loading shards:  33%|###  | 1/3 [00:10<00:20]Killed", "killed", "signal 9"),
        ("SignalException: Process 77 got signal: 1", "killed", "terminal"),
        ("ProcessExitedException: process 0 terminated with signal SIGILL", "crashed", "CPU"),
        (ECHOES + launchers_report(-6), "nccl_timeout", "timed out"),
        (raised_on_rank_3("KeyError: 'x'") + launchers_report(1, -15, -9), "user_code", "KeyError"),
        (launchers_report(1, -15, -9) + AFTERWARDS, "unknown", "only the report of its exit"),
        (STEP_ENDED + "srun: error: n1: task 1: Killed", "unknown", "only the report of its exit"),
        (launchers_report(-9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "host_oom", "memory"),
        ("the child exited with code -1", "unknown", "only the report of its exit"),
    ],
)
def test_a_signal_is_the_cause_unless_it_only_followed_a_failure(project, text, cause, words):
    found = why(project, HARMLESS + text)
    assert found.cause == cause
    assert words in found.summary


def test_a_crash_that_the_job_survived_long_ago_does_not_hide_its_exception(project):
    text = "ERROR: the grader exited with code -11\n" + "step\n" * 20_000 + raised_on_rank_3("KeyError: 'x'")
    assert why(project, text).cause == "user_code"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "Loss.cu:250: block: [0,0,0], thread: [1,0,0] Assertion `t >= 0 && t < n_classes` failed.\n" * 2000
            + raised_on_rank_3("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`"),
            "a label is outside",
        ),
        (
            raised_on_rank_3("RuntimeError: CUDA error: device-side assert triggered")
            + "Indexing.cu:1: block: [9,0,0], thread: [1,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n",
            "a token id or a position",
        ),
        (
            raised_on_rank_3("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, invalid usage")
            + "[rank3]: ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n[rank3]: Last error:\n"
            + "[rank3]: Duplicate GPU detected : rank 3 and rank 0 both on CUDA device 1000\n",
            "two ranks use the same GPU",
        ),
        (
            "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11040).\n"
            + raised_on_rank_3("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"),
            "driver is too old",
        ),
        (
            '  File "synchronize.py", line 57, in __init__\n    sl = _multiprocessing.SemLock(\n'
            "OSError: [Errno 28] No space left on device",
            "/dev/shm",
        ),
    ],
    ids=["label", "token", "same GPU", "old driver", "semaphore"],
)
def test_the_lines_around_a_vague_error_sharpen_it(project, text, words):
    assert words in why(project, text + AFTERWARDS).summary


@pytest.mark.parametrize(
    "bystander",
    [
        "{'text': 'I get RuntimeError: CUDA out of memory and then a Segmentation fault'}",
        "the user asks what No module named torch means",
        "slurm_load_jobs error: Socket timed out on send/recv operation",
        "/etc/profile: line 4: lmod: command not found",
        "Token indices sequence length is longer than the specified maximum sequence length for this model",
        '│   12 │   raise ValueError("Asking to pad but the tokenizer does not have a padding token")   │',
    ],
)
def test_data_code_and_harmless_lines_do_not_outweigh_a_real_ending(project, bystander):
    assert why(project, f"{bystander}\n{raised_on_rank_3('ZeroDivisionError: x')}").cause == "user_code"
    assert (
        why(project, f"{bystander}\nerror: *** JOB 7 ON n1 CANCELLED AT 1 DUE TO TIME LIMIT ***").cause == "time_limit"
    )


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("user_code", "KeyError: 'rank'"),
        ("user_code", "KeyError: 'philosophy'"),
        ("user_code", "TimeoutError: the solver stopped due to time limit"),
        ("missing_module", "ModuleNotFoundError: No module named 'importlib_metadata'"),
        ("hub_busy", "HfHubHTTPError: 503 Server Error: Service Unavailable (Request ID: 1-401a)"),
    ],
)
def test_a_message_is_not_taken_for_one_that_it_resembles(project, cause, line):
    assert why(project, raised_on_rank_3(line)).cause == cause


def test_a_sites_own_reason_is_shown_with_its_refusal(project):
    text = "sbatch: error: ask for at most 9 CPUs a GPU\nsbatch: error: Batch job submission failed: Unspecified error"
    found = why(project, text)
    assert (found.cause, found.summary) == ("slurm_refused", "a rule of your site refused the job")
    assert "at most 9 CPUs" in found.evidence[0]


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
