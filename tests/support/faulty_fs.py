"""A FUSE file system over a real folder, which counts operations, and delays, fails or stalls them.

    python faulty_fs.py BACKING MOUNT CONTROL

While CONTROL/stall exists nothing is answered. While CONTROL/flaky exists a third of the writes fail.
"""

import contextlib
import errno
import os
import random
import subprocess
import sys
import time
from pathlib import Path


def serve(backing, mount, control):
    import mfusepy

    chance = random.Random(0)

    def faulty(function, name="", can_fail=False):
        def run(_self, path, *args):
            while (control / "stall").exists():
                time.sleep(0.05)
            if (control / "flaky").exists():
                time.sleep(chance.uniform(0, 0.03))
                if can_fail and chance.random() < 1 / 3:
                    raise OSError(chance.choice([errno.EIO, errno.ESTALE, errno.ENOSPC]), "on purpose")
            result = function(backing + path, *args)
            if name:
                with open(control / "operations", "a") as file:
                    file.write(f"{name} {result if name == 'write' else 0}\n")
            return result or 0

        return run

    def attributes(path, _handle=None):
        found = os.lstat(path)
        return {key: getattr(found, key) for key in ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")}

    class Operations(mfusepy.Operations):
        use_ns = True
        getattr = faulty(attributes)
        readdir = faulty(lambda path, _: [".", "..", *os.listdir(path)])
        mkdir, unlink, open = faulty(os.mkdir), faulty(os.unlink), faulty(os.open)
        create = faulty(lambda path, mode, *_: os.open(path, os.O_RDWR | os.O_CREAT, mode), "create", True)
        rename = faulty(lambda path, new, *_: os.rename(path, backing + new), "rename", True)
        truncate = faulty(lambda path, length, *_: os.truncate(path, length))
        write = faulty(lambda _, data, offset, handle: os.pwrite(handle, data, offset), "write", True)
        release = faulty(lambda _, handle: os.close(handle))

        def read(self, _path, size, offset, handle):
            return os.pread(handle, size, offset)

        def flush(self, *_):
            raise OSError(errno.ENOSYS, "so that closing a file never waits for this process")

    mfusepy.FUSE(Operations(), mount, foreground=True)


@contextlib.contextmanager
def mounted(folder):
    """Gives the mount, the folder behind it and the control folder; or None where FUSE cannot be used."""
    backing, mount, control = (folder / name for name in ("backing", "mount", "control"))
    for path in (backing, mount, control):
        path.mkdir()
    server = subprocess.Popen([sys.executable, __file__, backing, mount, control], stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 30
        while server.poll() is None and not os.path.ismount(mount) and time.monotonic() < deadline:
            time.sleep(0.05)
        yield (mount, backing, control) if os.path.ismount(mount) else None
    finally:
        (control / "stall").unlink(missing_ok=True)
        if server.poll() is None:
            subprocess.run(["fusermount3", "-uz", mount], check=False)
        server.kill()
        server.wait()


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
