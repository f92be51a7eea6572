"""A model of NFS's lookup cache: a name that was found missing stays so, until its folder is listed."""

import errno
import io
import os


def remember_missing_names(monkeypatch, top):
    """For this process alone, as on a login node that is another client than the job's node."""
    missing = set()

    def looking_up(real):
        def call(path, *args, **options):
            name = "" if isinstance(path, int) else os.fsdecode(path)
            if name in missing:
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", name)
            try:
                return real(path, *args, **options)
            except FileNotFoundError:
                if name.startswith(str(top)):
                    missing.add(name)
                raise

        return call

    def revalidating(real, folder_of):
        def call(*args, **options):
            folder = folder_of(*map(str, args))
            missing.difference_update([name for name in missing if os.path.dirname(name) == folder])
            return real(*args, **options)

        return call

    for module, name in ((os, "stat"), (os, "lstat"), (io, "open")):
        monkeypatch.setattr(module, name, looking_up(getattr(module, name)))
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, revalidating(getattr(os, name), lambda folder=".": folder))
    for name in ("rename", "replace"):  # a client knows of its own changes
        monkeypatch.setattr(os, name, revalidating(getattr(os, name), lambda _, new: os.path.dirname(new)))
    monkeypatch.setattr(os, "mkdir", revalidating(os.mkdir, lambda new, *_: os.path.dirname(new)))
