"""Lists of visible devices, such as `CUDA_VISIBLE_DEVICES`. Entries stay text: they may be UUIDs or tiles."""

import os
from collections.abc import Iterable, Mapping, MutableMapping, Sequence

from rankwise.accelerator._common.errors import AcceleratorError


def entries(value: str) -> list[str]:
    """The devices in a list. As for the drivers, an empty or negative entry ends it."""
    found = []
    for entry in map(str.strip, value.split(",")):
        if not entry or entry.startswith("-"):
            break
        found.append(entry)
    return found


def narrow(env: MutableMapping[str, str], variables: Sequence[str], devices: Iterable[int | str]) -> None:
    """Set every variable to these devices, never reaching outside the first list that `env` has already."""
    chosen = [str(device).strip() for device in devices]
    inherited = next((name for name in variables if name in env), None)
    if inherited is not None:
        chosen = [_pick(device, inherited, env[inherited]) for device in chosen]
    for name in variables:
        env[name] = ",".join(chosen)


def _pick(device: str, variable: str, value: str) -> str:
    allowed = entries(value)
    if device.isdecimal():
        if int(device) < len(allowed):
            return allowed[int(device)]
    elif device in allowed:
        return device
    raise AcceleratorError(
        f"Device {device} was asked for, but {variable}={value!r} lists only {len(allowed)}. A number is a "
        f"place in that list, from 0. Ask for fewer devices, or change {variable}."
    )


def shared_by_torchrun(lists: Mapping[str, str]) -> bool:
    """Whether these lists came unchanged from torchrun, so that every rank on the host has the same ones."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    import psutil

    try:
        parent = psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False
    return "TORCHELASTIC_RUN_ID" not in parent and all(parent.get(name) == lists[name] for name in lists)
