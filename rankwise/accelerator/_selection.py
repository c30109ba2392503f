"""Choosing the accelerator: `set_accelerator()`, then the environment, then the first that has a device."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rankwise.accelerator._common.errors import AcceleratorError, summarize
from rankwise.accelerator._common.variable import request
from rankwise.accelerator._interface.accelerator import Accelerator

PLUGIN_GROUP = "rankwise.accelerators"

_BUILT_IN = {
    "cpu": "rankwise.accelerator._devices.cpu:CpuAccelerator",
    "cuda": "rankwise.accelerator._devices.cuda:CudaAccelerator",
    "hpu": "rankwise.accelerator._devices.hpu:HpuAccelerator",
    "mps": "rankwise.accelerator._devices.mps:MpsAccelerator",
    "sim": "rankwise.testing._sim:SimAccelerator",  # only ever by name
    "xpu": "rankwise.accelerator._devices.xpu:XpuAccelerator",
}
_VENDORS = ("cuda", "xpu", "hpu")
_LAST_RESORTS = ("mps", "cpu")
_ALIASES = {"gpu": "cuda", "nvidia": "cuda", "rocm": "cuda", "hip": "cuda", "amd": "cuda", "intel": "xpu"}
_ALIASES |= {"gaudi": "hpu", "habana": "hpu", "metal": "mps", "apple": "mps"}


class Finding(NamedTuple):
    """What detection learnt of one accelerator."""

    name: str
    accelerator: Accelerator | None
    """None if its class could not be loaded."""
    why_not: str
    """Empty if detection may choose it."""


class Choice(NamedTuple):
    name: str
    accelerator: Accelerator
    why: str
    passed_over: str = ""
    """If detection ended at the CPU: why it did not choose a device whose software is installed."""


def _load_built_in(name: str) -> object:
    module, _, attribute = _BUILT_IN[name].partition(":")
    return getattr(importlib.import_module(module), attribute)


def _plugins() -> dict[str, Callable[[], object]]:
    from importlib.metadata import entry_points

    found = sorted(entry_points(group=PLUGIN_GROUP), key=lambda point: point.name.lower())
    return {point.name.lower(): point.load for point in found}


def _other_device_types() -> list[str]:
    from rankwise.accelerator._torch import device_types

    return [name for name in device_types() if name not in _BUILT_IN]


def _validated(accelerator: Accelerator) -> Accelerator:
    name = getattr(accelerator, "name", None)
    if not isinstance(name, str) or not name:
        raise AcceleratorError(f"{type(accelerator).__name__} must set `name` to torch's device type.")
    return accelerator


class Selector:
    """One process's choice. It makes each accelerator once, and keeps the reason when it cannot."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._choice: Choice | None = None
        self._made: dict[str, Accelerator | str] = {}

    def choice(self) -> Choice:
        if self._choice is not None:
            return self._choice
        # Outside the lock: choosing imports torch, and another thread's import of torch may be asking too.
        variable, value = request()
        choice = (
            self._named(value, f"{variable}={value}", f"{variable}={value!r}") if value else self._detect()
        )
        with self._lock:
            self._choice = self._choice or choice
            return self._choice

    def choose(self, accelerator: Accelerator | str) -> None:
        if isinstance(accelerator, str):
            choice = self._named(accelerator, f"set_accelerator({accelerator!r})", repr(accelerator))
        elif isinstance(accelerator, Accelerator):
            choice = Choice(_validated(accelerator).name, accelerator, "set_accelerator() chose it")
        else:
            raise AcceleratorError(
                f"set_accelerator() takes a name or an Accelerator instance, not {accelerator!r}."
            )
        with self._lock:
            self._choice = choice

    def for_device_type(self, device_type: str) -> Accelerator:
        chosen = self.choice().accelerator
        if chosen.name == device_type:
            return chosen
        made = self._made.get(device_type) or self._make(device_type)
        if isinstance(made, str):
            raise AcceleratorError(f"There is no accelerator for {device_type} tensors: {made}.")
        return made

    def for_launching(self) -> Accelerator:
        from rankwise.accelerator._common.installation import evident_accelerator

        decided = self._choice or request()[1]
        name = None if decided or "torch" in sys.modules or _plugins() else evident_accelerator()
        return self.choice().accelerator if name is None else self._named(name, "", "").accelerator

    def survey(self) -> Iterator[Finding]:
        """Each accelerator in the order of detection. Nothing is imported for those never reached."""
        seen = set()
        for names in (_plugins, lambda: _VENDORS, _other_device_types, lambda: _LAST_RESORTS):
            for name in names():
                if name not in seen:
                    seen.add(name)
                    yield self._examine(name)

    def _examine(self, name: str) -> Finding:
        made = self._make(name)
        if isinstance(made, str):
            return Finding(name, None, made)
        try:
            return Finding(name, made, made._why_absent() or made._why_passed_over())
        except Exception as error:
            return Finding(name, made, f"asking for devices failed with {summarize(error)}")

    def _detect(self) -> Choice:
        passed_over: list[str] = []
        installed: list[str] = []
        for name, accelerator, why_not in self.survey():
            if accelerator is not None and not why_not:
                why_cpu = "; ".join(installed) if accelerator.name == "cpu" else ""
                return Choice(name, accelerator, "it is the first that has a device", why_cpu)
            passed_over.append(f"{name}: {why_not}")
            if accelerator is None or accelerator._deserves_notice():
                import logging

                logging.getLogger("rankwise").warning("rankwise: not using %s: %s.", name, why_not)
            elif accelerator._is_installed():
                installed.append(f"not using {name}: {why_not}")
        raise AcceleratorError(f"No accelerator can be used. {'; '.join(passed_over)}.")

    def _named(self, text: str, asker: str, quoted: str) -> Choice:
        name = text.strip().lower()
        if name not in _BUILT_IN and name not in _plugins():
            from rankwise.accelerator._torch import is_device_type

            if not is_device_type(name):
                raise AcceleratorError(f"{quoted} is not an accelerator. {_suggest(name)}")
        made = self._make(name)
        if isinstance(made, str):
            raise AcceleratorError(f"{asker} cannot be used: {made}. Mend or reinstall that plugin.")
        made._requested_by = asker
        return Choice(name, made, f"{asker} asks for it")

    def _make(self, name: str) -> Accelerator | str:
        if name not in self._made:
            self._made.setdefault(name, _construct(name))
        return self._made[name]


def _construct(name: str) -> Accelerator | str:
    """The accelerator of that name, or why it cannot be made. A plugin may replace a built-in one."""
    load = _plugins().get(name) or (partial(_load_built_in, name) if name in _BUILT_IN else None)
    if load is None:
        from rankwise.accelerator._devices.other import OtherAccelerator

        return OtherAccelerator(name)
    try:
        loaded = load()
        if not (isinstance(loaded, type) and issubclass(loaded, Accelerator)):
            return f"its entry point is {loaded!r}, not a subclass of Accelerator"
        return _validated(loaded())
    except (Exception, SystemExit) as error:
        return f"loading it failed with {summarize(error)}"


def _suggest(name: str) -> str:
    from rankwise._common.words import nearest, suggest

    names = {*_BUILT_IN, *_plugins(), *_other_device_types()}
    return suggest(_ALIASES.get(nearest(name, [*names, *_ALIASES]) or name, name), names)


SELECTOR = Selector()


def get_accelerator() -> Accelerator:
    """The accelerator of this process. The first call chooses it."""
    return SELECTOR.choice().accelerator


def set_accelerator(accelerator: Accelerator | str) -> None:
    """Choose the accelerator, by name or as an instance, whatever the environment says."""
    SELECTOR.choose(accelerator)


def accelerator_for(device_type: str) -> Accelerator:
    """The chosen accelerator if it has that device type, otherwise one that has. The choice stays."""
    return SELECTOR.for_device_type(device_type)


def accelerator_for_launching() -> Accelerator:
    """What the ranks on this host will choose. torch is imported only if nothing else can tell."""
    return SELECTOR.for_launching()
