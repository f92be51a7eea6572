"""Common mistakes in a program or its batch script."""

from jobctl.core.diagnosis.signs.sign import QUOTE, Sign

SIGNS = [
    Sign(
        "user_code",
        """
        Cannot re-initialize CUDA in forked subprocess
        CUDA error: initialization error
        """,
        "a forked process, such as a data-loader worker, used CUDA",
        "keep CUDA out of the dataset and the collator, use the 'spawn' start method, or use no workers",
    ),
    Sign(
        "user_code",
        "has finished its bootstrapping phase",
        "a new process ran the main script again from its top",
        "put the script's work under `if __name__ == '__main__':`",
    ),
    Sign(
        "user_code",
        """
        Can't pickle
        TypeError: cannot pickle
        Can't get local object
        """,
        QUOTE,
        "what goes to a worker or into a checkpoint must be picklable: define it at the top of a module, or use no "
        "workers",
    ),
    Sign(
        "config_mismatch",
        """
        api_key not configured
        No API key configured
        wandb…user is not logged in
        """,
        "Weights & Biases has no API key, and a job has no terminal at which to ask",
        "run `wandb login` or export WANDB_API_KEY before submitting, or set WANDB_MODE to offline or disabled",
    ),
    Sign(
        "config_mismatch",
        """
        Run initialization has timed out
        Error communicating with wandb process
        """,
        "Weights & Biases could not start, most often because the node has no internet",
        "set WANDB_MODE=offline, and upload later with `wandb sync`",
    ),
    Sign(
        "config_mismatch",
        "MKL_THREADING_LAYER=INTEL is incompatible",
        "MKL and torch use different OpenMP libraries",
        "set MKL_THREADING_LAYER=GNU",
    ),
    Sign(
        "user_code",
        """
        PermissionError:
        Read-only file system
        """,
        QUOTE,
        "use a place that you may write to and read from on the nodes; for a cache, set HF_HOME, TRITON_CACHE_DIR or "
        "TMPDIR",
    ),
    Sign(
        "user_code",
        """
        FileNotFoundError:
        can't open file…No such file
        """,
        QUOTE,
        "check the path: it must exist on every node, and a relative one starts from the job's working directory",
    ),
    Sign(
        "missing_module",
        """
        Run 'conda init' before 'conda activate'
        has not been properly configured to use 'conda activate'
        """,
        "conda is not set up in the job's shell",
        "put `source $(conda info --base)/etc/profile.d/conda.sh` before `conda activate`",
        is_often_harmless=True,
    ),
    Sign(
        "missing_module",
        """
        : command not found
        execve():…No such file
        """,
        QUOTE,
        "load its module or activate its environment in the batch script, or give its full path",
        is_often_harmless=True,
    ),
]
