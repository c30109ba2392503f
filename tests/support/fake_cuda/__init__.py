"""A fake CUDA driver and NCCL, over which torch's real CUDA 13 build runs with no GPU.

It is a library that is loaded ahead of NVIDIA's. docs/verification.md says what it models and what it lacks.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path

_HERE = Path(__file__).parent


def is_loaded():
    return hasattr(ctypes.CDLL(None), "fake_contexts")


def counter(name):
    """One of the counters at the top of runtime.cpp's interface, such as `host_waits`."""
    return getattr(ctypes.CDLL(None), f"fake_{name}")()


def environment():
    """The variables under which a process gets the fake. It is compiled if its source has changed."""
    sources = sorted(_HERE.glob("*.cpp"))
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in [*sources, _HERE / "streams.h"]))
    library = Path(sys.prefix, f"fake-cuda-{checksum:08x}", "libcuda.so.1")
    if not library.exists():
        headers = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")
        if not (headers / "crt").is_dir():
            sys.exit(f"CUDA 13's headers are not in {headers}. `make test-cuda` installs them.")
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-pthread", "-Wno-deprecated-declarations"]
        command = ["g++", *flags, f"-I{headers}", f"-Wl,-soname,{library.name}", *sources, "-o", draft]
        subprocess.run(command, check=True)
        for alias in ("libamdhip64.so", "libnvidia-ml.so.1"):
            with contextlib.suppress(FileExistsError):
                library.with_name(alias).symlink_to(library.name)
        draft.replace(library)
    return {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": str(library.parent), "DISABLE_ADDMM_CUDA_LT": "1"}


def set_free_time(seconds):
    """How long it takes to give a block of memory back to the driver."""
    ctypes.CDLL(None).fake_set_free_ns(ctypes.c_long(round(seconds * 1e9)))


def set_readings(**readings):
    """What NVML says from now on. The names are those at the top of nvml.cpp."""
    for name, value in readings.items():
        ctypes.CDLL(None).fake_set_reading(name.encode(), ctypes.c_long(value))
