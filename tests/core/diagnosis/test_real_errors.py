"""Errors that the installed libraries, the shell and SLURM really print."""

import os
import subprocess
import sys
import traceback

import pytest

import jobctl

TWO_RANKS = """\
import os, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(1, 1)
is_last = os.environ["RANK"] == "1"
{mistake}
model = torch.nn.parallel.DistributedDataParallel(model)
for step in range(3):
    model(torch.ones(1)).backward()
"""


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, unk_token="?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def load_cut_short(torch, folder):
    torch.save(torch.ones(1000), folder / "cut.pt")
    os.truncate(folder / "cut.pt", 500)
    torch.load(folder / "cut.pt")


def load_with_an_object(torch, folder):
    torch.save(folder, folder / "state.pt")
    torch.load(folder / "state.pt")


def load_unknown_model(transformers, folder):
    (folder / "config.json").write_text('{"model_type": "newer"}')
    transformers.AutoConfig.from_pretrained(folder)


def mistakes(folder):
    """Each with its cause, and words of its summary."""
    import safetensors.torch
    import torch
    import transformers
    from torch import nn

    (folder / "pointer.safetensors").write_text("version 1 of a pointer, and no weights")
    logits = torch.ones(1, 3)
    return [
        ("index_out_of_range", "the label 7 ", lambda: nn.functional.cross_entropy(logits, torch.tensor([7]))),
        ("index_out_of_range", "token id", lambda: nn.Embedding(3, 2)(torch.tensor([3]))),
        ("precision", "two dtypes", lambda: nn.Linear(3, 1)(logits.bfloat16())),
        ("precision", "integers", lambda: nn.Embedding(3, 2)(logits)),
        ("precision", "NaN", lambda: torch.multinomial(logits * torch.nan, 1)),
        ("host_oom", "main memory", lambda: torch.empty(2**58)),
        ("ddp", "no process group", lambda: torch.distributed.get_rank()),
        ("ddp", "launcher", lambda: torch.distributed.init_process_group("gloo")),
        ("ddp", "wrapper", lambda: nn.DataParallel(nn.Linear(1, 1)).generate),
        ("tokenizer", "padding token", lambda: tokenizer()(["a"], padding=True)),
        ("tokenizer", "chat template", lambda: tokenizer().apply_chat_template([{"role": "user", "content": "a"}])),
        ("tokenizer", "not text", lambda: tokenizer()([None])),
        ("tokenizer", "decode an id", lambda: tokenizer().decode([-100])),
        ("bad_checkpoint", "damaged", lambda: load_cut_short(torch, folder)),
        ("bad_checkpoint", "damaged", lambda: safetensors.torch.load_file(folder / "pointer.safetensors")),
        ("version_mismatch", "more than weights", lambda: load_with_an_object(torch, folder)),
        ("version_mismatch", "too old", lambda: load_unknown_model(transformers, folder)),
        ("version_mismatch", "AdamW", lambda: exec("from transformers import AdamW")),
        ("config_mismatch", "does not exist", lambda: transformers.AutoConfig.from_pretrained(folder / "typo")),
        ("config_mismatch", "other shapes", lambda: nn.Linear(1, 2).load_state_dict(nn.Linear(1, 3).state_dict())),
        ("bad_data", "empty", lambda: torch.utils.data.DataLoader([], shuffle=True)),
        ("user_code", "trainable", lambda: logits.sum().backward()),
    ]


@pytest.mark.full
def test_the_libraries_errors(tmp_path):
    log = tmp_path / "job.log"
    missed = []
    for cause, words, mistake in mistakes(tmp_path):
        with pytest.raises(Exception) as raised:
            mistake()
        log.write_text("".join(traceback.format_exception(raised.value)))
        found = jobctl.why(log)
        if found.cause != cause or words not in found.summary:
            missed.append((cause, words, found))
    assert missed == []


@pytest.mark.parametrize(("number", "cause"), [(1, "killed"), (7, "crashed"), (9, "killed"), (11, "crashed")])
def test_the_shells_report_of_a_signal(tmp_path, number, cause):
    die = f"import os, signal; signal.signal(1, signal.SIG_DFL); os.kill(os.getpid(), {number})"
    script = tmp_path / "job.sh"
    script.write_text(f"ulimit -c 0\n{sys.executable} -c '{die}'\necho done\n")
    log = tmp_path / "job.log"
    log.write_bytes(subprocess.check_output(["bash", script], stderr=subprocess.STDOUT))
    found = jobctl.why(log)
    assert found.cause == cause
    assert f"signal {number} " in found.summary


@pytest.mark.full
@pytest.mark.parametrize(
    ("mistake", "cause", "words"),
    [
        ("if is_last: os.kill(os.getpid(), 9)", "killed", "signal 9"),
        ("os.kill(os.getppid(), 1); __import__('time').sleep(60)", "killed", "terminal"),
        ("model.spare = torch.nn.Parameter(torch.ones(1))", "ddp", "no part in the loss"),
        ("if is_last: 1 / 0", "user_code", "ZeroDivisionError"),
    ],
)
def test_the_log_of_torchrun(tmp_path, mistake, cause, words):
    script = tmp_path / "train.py"
    script.write_text(TWO_RANKS.format(mistake=mistake))
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, script]
    log = tmp_path / "job.log"
    with log.open("wb") as output:
        subprocess.run(torchrun, stdout=output, stderr=output, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    found = jobctl.why(log)
    assert found.cause == cause, log.read_text()
    assert words in found.summary
