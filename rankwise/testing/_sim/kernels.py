"""The device's operators: each is the CPU's own kernel, behind a GPU's rules about where tensors may be."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from rankwise.testing._sim.memory import HostViews
from rankwise.testing._sim.module import TIMELINE

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]

# These have no kernel for the CPU alone, and their general one would take another path for another device.
_ALSO_THE_CPUS = ("copy_", "_to_copy", "convolution", "convolution_backward")
_TAKE_HOST_TENSORS = {"copy_", "_to_copy", "_foreach_copy_", "index", "index_put_", "_index_put_impl_"}
_MAKE_THE_HOST_WAIT = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}
_AUTOCAST_NARROWS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "conv1d", "conv2d", "conv3d")
_AUTOCAST_WIDENS = ("cross_entropy_loss", "nll_loss", "mse_loss")


def operator(name: str) -> Any:
    """The operator with a name like `aten::add.Tensor`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def operators_of(dispatch_key: str, namespace: str) -> Iterator[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return (name for name in names if name.startswith(f"{namespace}::"))


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.is_view:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)  # only sizes and strides are touched
    name, views = op._opname, HostViews()
    with torch._C.DisableTorchFunction():
        host_args = views.to_host(args)
        host_kwargs = {key: views.to_host(value) for key, value in kwargs.items()}
        if name not in _TAKE_HOST_TENSORS and any(tensor.dim() for tensor in views.off_device):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, sim:0 and "
                f"cpu, in {op}. Move each with .to(get_accelerator().current_device_name())."
            )
        target = args[0].device if name == "copy_" else kwargs.get("device")
        leaves = target is not None and target.type in ("cpu", "meta")
        if leaves or name in _MAKE_THE_HOST_WAIT:
            TIMELINE.catch_up()
        result = op(*host_args, **host_kwargs)
        if op._schema.is_mutable:
            views.carry_back_layouts()
        return result if leaves else views.to_device(result)


def _run_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _run(operator(name), *args, **kwargs)


def _attention(*args: Any, **kwargs: Any) -> Any:
    """torch picks an algorithm by the device's type. Pick as it would for the CPU, so as to round alike."""
    op = aten.scaled_dot_product_attention.default
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if aten._fused_sdp_choice(*args, **kwargs) != SDPBackend.FLASH_ATTENTION.value:
        return op.decompose(*args, **kwargs)
    named.pop("enable_gqa", None)
    if (mask := named.get("attn_mask")) is not None and mask.dtype == torch.bool:
        named["attn_mask"] = torch.zeros_like(mask, dtype=named["query"].dtype).masked_fill(~mask, -torch.inf)
    return aten._scaled_dot_product_flash_attention_for_cpu(**named)[0]


def _autocast(name: str, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.float32 if name in _AUTOCAST_WIDENS else torch.get_autocast_dtype("sim")

    def cast(value: Any) -> Any:
        eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 8
        return value.to(dtype) if eligible else value

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operator(f"aten::{name}")(*map(cast, args), **{k: cast(v) for k, v in kwargs.items()})


def _pin(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    pinned = tensor.clone()
    pinned.untyped_storage().pinned_for_sim = True  # type: ignore[attr-defined]
    return pinned


def register(operators: torch.library.Library, fallbacks: torch.library.Library) -> None:
    general = operators_of("CompositeExplicitAutograd", "aten")
    names = {*operators_of("CPU", "aten"), *(name for name in general if "::_foreach_" in name)}
    for name in names | {f"aten::{name}" for name in _ALSO_THE_CPUS}:
        operators.impl(name, functools.partial(_run_by_name, name), "PrivateUse1")
    operators.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        operators.impl("scaled_dot_product_attention", _attention, key)
    operators.impl("_pin_memory", _pin, "CPU")
    operators.impl("is_pinned", lambda tensor, *_: hasattr(tensor.untyped_storage(), "pinned_for_sim"), "CPU")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_AUTOCAST_NARROWS, "scaled_dot_product_attention", *_AUTOCAST_WIDENS):
        operators.impl(name, functools.partial(_autocast, name), "AutocastPrivateUse1")
