"""Other people's training stacks: an environment for each, and the command line of each framework.

An environment is built on first use, in the folder that TEST_STACKS names (default .venv/stacks), and again when its
pins change. All but python-3.9 borrow torch, and whatever else they do not pin, from the tests' own environment.
None of them can import jobctl. `python tests/stacks.py [STACK…]` builds them ahead of time.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
PROGRAMS = REPOSITORY / "tests/programs"
DATA = REPOSITORY / "jobs/data/train.jsonl"

# Without these, some of the libraries call home.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "USE_HF": "1",  # swift asks ModelScope otherwise
}

# Installed without their dependencies, so that nothing is left for pip to choose.
PINS = {
    "transformers-4.46": """
        transformers==4.46.3 accelerate==1.1.1 huggingface_hub==0.36.2 peft==0.13.2 tokenizers==0.20.3
    """,
    "transformers-4.57": """
        transformers==4.57.6 accelerate==1.11.0 huggingface_hub==0.36.2 peft==0.18.1 tokenizers==0.22.2
    """,
    "llamafactory": """
        llamafactory==0.9.5 accelerate==1.11.0 av==16.0.0 datasets==4.0.0 dill==0.3.8 docstring_parser==0.18.0
        fastapi==0.170.1 fire==0.7.1 fsspec==2025.3.0 huggingface_hub==1.33.0 multiprocess==0.70.16 omegaconf==2.4.0
        peft==0.18.1 sentencepiece==0.2.3 shtab==1.14.2 sse-starlette==5.0.0 starlette==1.11.2 termcolor==3.4.0
        tiktoken==0.14.0 tokenizers==0.22.2 torchdata==0.11.0 transformers==5.6.0 trl==0.24.0 tyro==0.8.14
        uvicorn==0.58.0
    """,
    "swift": """
        ms-swift==4.6.0 accelerate==1.16.0 addict==2.4.0 attrdict==2.0.1 binpacking==2.0.1 cffi==2.1.1
        cryptography==51.0.1 dacite==1.9.3 pycparser==3.12
        datasets==4.8.4 fastapi==0.170.1 fsspec==2026.2.0 huggingface_hub==1.33.0 importlib_metadata==10.2.0
        jiter==0.21.0 json_repair==0.64.11 lazy-importer==0.1.0 modelscope==1.40.2 modelscope-hub==0.5.1
        openai==3.76.1 peft==0.20.0 rouge==1.0.1 sentencepiece==0.2.3 simplejson==4.3.0 starlette==1.11.2
        tiktoken==0.14.0 transformers==5.19.0 trl==0.29.1 uvicorn==0.58.0 zipp==4.1.2 zstandard==0.26.0
    """,
    "lightning": """
        lightning==2.6.6 lightning-utilities==0.15.3 pytorch-lightning==2.6.6 torchmetrics==1.9.0
        hydra-core==1.3.8 antlr4-python3-runtime==4.9.3 omegaconf==2.3.1
    """,
    "python-3.9": """
        transformers==4.46.3 accelerate==1.1.1 huggingface_hub==0.36.2 peft==0.13.2 tokenizers==0.20.3
        certifi==2025.8.3 charset-normalizer==3.4.3 idna==3.10 packaging==25.0 psutil==7.0.0 pyyaml==6.0.2
        importlib_metadata==8.7.0 regex==2025.7.34 requests==2.32.5 safetensors==0.6.2 tqdm==4.67.1 urllib3==2.5.0
        zipp==3.23.0
    """,
}
# The tests' own versions of these break an older transformers, which imports them if it finds them.
HIDDEN = {
    "transformers-4.46": ["datasets", "kernels", "trl"],
    "transformers-4.57": ["datasets", "kernels", "trl"],
    "llamafactory": ["kernels"],
    "swift": ["kernels"],
}
SHARED_WITH = {"hydra": "lightning"}
CONDA_PINS = {"python-3.9": ["python=3.9.23", "pytorch-cpu=2.7.1", "numpy=2.0.2", "pip=25.2"]}
LAUNCHERS = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}


def python_of(stack: str) -> Path:
    """The Python of a stack's environment. The stack's commands are beside it."""
    name = SHARED_WITH.get(stack, stack)
    pins = " ".join([*CONDA_PINS.get(name, []), *PINS[name].split(), *HIDDEN.get(name, [])])
    stacks = REPOSITORY / os.environ.get("TEST_STACKS", ".venv/stacks")
    stacks.mkdir(parents=True, exist_ok=True)
    folder = stacks / name
    installed = folder / "installed"
    with (stacks / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != pins:
            build(name, folder)
            installed.write_text(pins)
    return folder / "bin/python"


def build(name: str, folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    if name in CONDA_PINS:
        create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", folder, *CONDA_PINS[name]], check=True)
    else:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)

    python = folder / "bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
    subprocess.run([*install, *PINS[name].split()], check=True)
    for command, module in LAUNCHERS.items():
        script = folder / "bin" / command
        script.unlink(missing_ok=True)  # conda's files are hard links into its cache
        script.write_text(f"#!{python}\nfrom {module} import main\n\nif __name__ == '__main__':\n    main()\n")
        script.chmod(0o755)
    if name in CONDA_PINS:
        return

    (site,) = folder.glob("lib/*/site-packages")
    lines = [f"import sys; sys.modules[{module!r}] = None" for module in HIDDEN.get(name, [])]
    lines.append(sysconfig.get_path("purelib"))
    (site / "rest.pth").write_text("\n".join(lines))
    if name == "llamafactory":
        (site / "torchaudio.py").touch()  # always imported, and used only for sound


def trl_command(folder: Path, model: Path, output: Path, max_steps: int, accumulation: int = 1) -> list[str]:
    """`trl sft`, of the tests' own environment. Its data goes into the folder."""
    data = folder / "trl-data"
    data.mkdir(parents=True, exist_ok=True)
    shutil.copy(DATA, data / "train.jsonl")
    settings = {
        **training_arguments(output, max_steps, accumulation),
        "model_name_or_path": model,
        "dataset_name": data,
        "dtype": "float32",
    }
    return [str(Path(sys.executable).with_name("trl")), "sft", *as_options(settings)]


def llamafactory_command(folder: Path, model: Path, output: Path, max_steps: int, accumulation: int = 1) -> list[str]:
    """`llamafactory-cli train`. Its data and its config go into the folder."""
    data = folder / "llamafactory-data"
    data.mkdir(parents=True, exist_ok=True)
    shutil.copy(DATA, data / "train.jsonl")
    columns = {"prompt": "prompt", "query": None, "response": "completion"}
    (data / "dataset_info.json").write_text(json.dumps({"colours": {"file_name": "train.jsonl", "columns": columns}}))
    settings = {
        **training_arguments(output, max_steps, accumulation),
        "model_name_or_path": str(model),
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "full",
        "dataset_dir": str(data),
        "dataset": "colours",
        "template": "empty",
        "cutoff_len": 64,
    }
    config = folder / f"llamafactory-{output.name}.yaml"
    config.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in settings.items()))
    return [str(python_of("llamafactory").with_name("llamafactory-cli")), "train", str(config)]


def swift_command(folder: Path, model: Path, output: Path, max_steps: int, accumulation: int = 1) -> list[str]:
    """`swift sft`. Its data goes into the folder. Each start makes a new folder, `v0-DATE` and so on, in the output."""
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / "swift-data.jsonl"
    with data.open("w") as file:
        for line in DATA.read_text().splitlines():
            row = json.loads(line)
            print(json.dumps({"query": row["prompt"], "response": row["completion"]}), file=file)
    settings = {
        **training_arguments(output, max_steps, accumulation),
        "model": model,
        "model_type": "llama",
        "template": "default",
        "check_model": False,
        "tuner_type": "full",
        "torch_dtype": "float32",
        "dataset": data,
        "max_length": 128,
        "dataloader_num_workers": 0,
        "ddp_backend": "gloo",
    }
    return [str(python_of("swift").with_name("swift")), "sft", *as_options(settings)]


def training_arguments(output: Path, max_steps: int, accumulation: int) -> dict[str, object]:
    """The TrainingArguments that all the frameworks get. More accumulation makes a step slower."""
    return {
        "output_dir": str(output),
        "max_steps": max_steps,
        "gradient_accumulation_steps": accumulation,
        "per_device_train_batch_size": 1,
        "learning_rate": 0.003,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "fp16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
    }


def as_options(settings: dict[str, object]) -> list[str]:
    words = []
    for key, value in settings.items():
        words += [f"--{key}", str(value)]
    return words


if __name__ == "__main__":
    for stack in sys.argv[1:] or PINS:
        print(python_of(stack))
