"""The file that every Python of a program's job runs at its start. The rank starter puts a copy on PYTHONPATH.

It runs under Python 2.7 too, never raises, and imports nothing of jobctl's until the program imports a trainer.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_WATCHED = (
    "transformers.trainer",
    "transformers.training_args",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)


def _read_settings():
    import json

    with open(os.path.join(_FOLDER, "settings.json")) as file:
        return json.load(file)


def _note_why_not(reason):
    with open(os.path.join(os.environ["JOBCTL_LOG_DIR"], "not-attached.txt"), "w") as file:
        file.write(reason)


def _on_import(module):
    try:
        if sys.version_info < (3, 9):
            _note_why_not("the hook needs Python 3.9 or later, and the trainer runs under " + sys.version.split()[0])
            return
        from jobctl.ranks import hook

        hook.on_import(module)
    except Exception as error:
        reason = "the hook failed on " + module.__name__ + ": " + repr(error)
        sys.stderr.write("jobctl: warning: " + reason + "\n")
        _note_why_not(reason)


class _Finder:
    """Finds a watched module as Python would, and has `_on_import` called once it has run."""

    def find_spec(self, name, path, target=None):
        if name not in _WATCHED:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        run_module = spec.loader.exec_module

        def run_and_tell(module):
            run_module(module)
            _on_import(module)

        spec.loader.exec_module = run_and_tell
        return spec


def _is_launcher(names):
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().decode("utf-8", "replace").split("\0")
    programs = [word for word in words[1:] if not word.startswith("-")]
    return bool(programs) and os.path.basename(programs[0]) in names


def _hold_term_while_ranks_train():
    """Preemption sends TERM to a launcher too, which would kill the ranks while they are saving."""
    import signal

    set_handler = signal.signal
    get_handler = signal.getsignal
    launchers_own = [signal.getsignal(signal.SIGTERM)]

    def on_term(number, frame):
        handler = launchers_own[0]
        if os.path.exists(os.path.join(_FOLDER, "training")) or handler == signal.SIG_IGN:
            return
        if callable(handler):
            handler(number, frame)
            return
        set_handler(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    def set_handler_behind_ours(number, handler):
        if number != signal.SIGTERM:
            return set_handler(number, handler)
        earlier = launchers_own[0]
        launchers_own[0] = handler
        return earlier

    def get_handler_behind_ours(number):
        if number != signal.SIGTERM:
            return get_handler(number)
        return launchers_own[0]

    set_handler(signal.SIGTERM, on_term)
    signal.signal = set_handler_behind_ours
    signal.getsignal = get_handler_behind_ours


def _install():
    settings = _read_settings()
    if "JOBCTL_NODE_DIR" not in os.environ:  # DeepSpeed's ssh launchers pass on PYTHONPATH, and not these
        os.environ.update(settings["variables"])
    open(os.path.join(os.environ["JOBCTL_LOG_DIR"], "hook-loaded"), "a").close()  # first: a container may not see it
    if settings["runtime"] not in sys.path:
        sys.path.append(settings["runtime"])
    if sys.version_info >= (3, 4):
        sys.meta_path.insert(0, _Finder())
    if _is_launcher(settings["launchers"]):
        _hold_term_while_ranks_train()


def _run_next_sitecustomize():
    """Python runs only the first on its path. Debian has one, and so may the project."""
    folders = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    if sys.version_info < (3, 5):
        return
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("sitecustomize", folders)
    if spec is not None and spec.loader is not None:
        module = module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        _install()
    except Exception as error:
        sys.stderr.write("jobctl: warning: the hook could not be loaded: " + repr(error) + "\n")
    _run_next_sitecustomize()
