"""What the launcher asks the accelerator: how many slots a host has, and which devices a rank may see."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

from rankwise._common.errors import InputError, SetupError
from rankwise.accelerator import Accelerator, AcceleratorError
from rankwise.accelerator._common.drivers import amd_gpus, nvidia_gpus
from rankwise.accelerator._common.variable import request
from rankwise.accelerator._common.visible import entries
from rankwise.accelerator._selection import accelerator_for_launching
from rankwise.launcher._common.cores import numa_nodes
from rankwise.launcher._common.hostfile import MAX_SLOTS


@contextlib.contextmanager
def accelerator_under(environ: Mapping[str, str]) -> Iterator[Accelerator]:
    """The accelerator that a rank with these variables would get. `os.environ` is restored afterwards."""
    before = dict(os.environ)
    os.environ.update(environ)
    os.environ.pop("RANKWISE_LOG_DIR", None)  # or importing torch would start logging in this process
    try:
        yield accelerator_for_launching()
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def local_slots(environ: Mapping[str, str]) -> tuple[list[int], str]:
    """The ids that filters use for this host's slots, and a phrase that explains them in error messages."""
    with accelerator_under(environ) as accelerator:
        variable, devices = _inherited(accelerator, environ)
        if variable and devices:
            if all(device.isdecimal() for device in devices):
                return list(dict.fromkeys(map(int, devices))), f", the devices in {variable}"
            return list(range(len(devices))), f", places in {variable}"
        if accelerator.name == "cpu":
            return list(range(_cpu_slots(environ))), " (on the CPU, --num_gpus N gives N ranks)"
        if accelerator.name == "cuda" and not variable and (count := nvidia_gpus()):
            return list(range(count)), ""
        _require(accelerator, ", and no --hostfile names another")
        return list(range(accelerator.device_count())), ""


def limit_devices(accelerator: Accelerator, environ: dict[str, str], slots: Sequence[int]) -> dict[str, str]:
    """Narrow `environ` to the devices of these slots, and return the variables that do it."""
    require_devices(accelerator, environ, slots)
    accelerator.set_visible_devices_envs(environ, list(dict.fromkeys(slots)))
    return {name: environ[name] for name in accelerator.visible_devices_envs() if name in environ}


def require_devices(accelerator: Accelerator, environ: Mapping[str, str], slots: Sequence[int]) -> None:
    """Raise unless the inherited list allows each slot's device, and the host has it."""
    variable, devices = _inherited(accelerator, environ)
    needs = f"The job needs {max(slots) + 1} device{'s' * (max(slots) > 0)}"
    if variable and max(slots) >= len(devices):
        raise InputError(
            f"{needs}, but {variable}={environ[variable]!r} allows {len(devices)}. "
            f"Ask for fewer slots, or change {variable}."
        )
    if not accelerator.visible_devices_envs():
        return
    # The driver's count is quick. Only torch's, which takes seconds, is reason enough to refuse a job.
    on_host = (nvidia_gpus() or amd_gpus()) if accelerator.name == "cuda" else 0
    wanted = [devices[slot] if variable else str(slot) for slot in slots]
    if on_host and all(int(device) < on_host for device in wanted if device.isdecimal()):
        return
    count = accelerator.device_count() if not variable or accelerator._is_installed() else 0
    if count > max(slots) or (variable and not count and not on_host):
        return  # in the second case the list is all there is to go by: the ranks may run another Python
    if not count:
        _require(accelerator)
    among = f" of those in {variable}={environ[variable]!r}" if variable else ""
    raise InputError(
        f"{needs}, but this host has {count} {accelerator.name} device{'s' * (count > 1)}{among}. "
        f"Start at most {count} rank{'s' * (count > 1)} on it, or set {request()[0]}=cpu to run on the CPU."
    )


def _require(accelerator: Accelerator, more: str = "") -> None:
    try:
        accelerator._require()
    except AcceleratorError as error:
        raise SetupError(
            f"This host has no {accelerator.name} device to start a rank on{more}. {error}"
        ) from None


def _inherited(accelerator: Accelerator, environ: Mapping[str, str]) -> tuple[str | None, list[str]]:
    variable = next((name for name in accelerator.visible_devices_envs() if name in environ), None)
    return variable, entries(environ[variable]) if variable else []


def _cpu_slots(environ: Mapping[str, str]) -> int:
    if not (size := environ.get("LOCAL_SIZE", "").strip()):
        return max(1, len(numa_nodes()))
    if not (size.isdecimal() and len(size) < 10 and 0 < int(size) <= MAX_SLOTS):
        raise InputError(f"LOCAL_SIZE={size!r} must be a whole number from 1 to {MAX_SLOTS}, or be unset.")
    return int(size)
