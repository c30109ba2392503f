"""What kind of work each kernel does, and which are the costliest."""

import re
from collections.abc import Iterable

import numpy as np

from rankwise.logging._model.summary import Kernel
from rankwise.logging._storage.traces.trace import Trace
from rankwise.logging._storage.traces.tracks import Index, Mask

MAX_LISTED = 100

# The first that matches counts: a convolution may be computed as a matrix product, and a copy elementwise.
_PATTERNS = {
    "collective": r"^(?:void )?(?:[nrxh]ccl|msccl)|nccl(?:dev|symk?)?kernel|oneccl|^c10d::"
    r"|cross_device_reduce|(?:one_shot|two_shot|multimem)_all_|deep_ep::",
    "attention": r"attention|attn|flash|fmha|sdpa|_fa[23]_",
    "copy": r"^memcpy|^memset|copy|nchwtonhwc|nhwctonchw|transpose(?!d?_?conv|\dd)|^aten::(?:cat|clone)$",
    "convolution": r"conv(?!ert)|[dw]grad|fprop|winograd|igemm|im2col|col2im|_bwd_weight",
    "matrix product": r"gem[mv]|matmul|nvjet|^cijk_|splitkreduce"
    r"|(?:^|::|_)(?:add|badd)?b?mm(?:$|_)|::linear$",
    "elementwise": r"elementwise|pointwise|^triton_poi|multi_tensor_apply"
    r"|^aten::(?:_foreach_\w+|add|sub|mul|div"
    r"|neg|pow|sqrt|exp|relu|gelu|silu|tanh|sigmoid|clamp(?:_min)?|lerp|addc(?:mul|div)|fill|where|threshold)"
    r"(?:_|_backward)?$",
    "other": "",
}
KINDS = tuple(_PATTERNS)
COLLECTIVE, ATTENTION, COPY, CONVOLUTION, PRODUCT, _, OTHER = range(len(KINDS))
_COMPILED = [re.compile(pattern, re.IGNORECASE) for pattern in _PATTERNS.values()]
_FUSED = re.compile(r"triton_(?:poi|red|per)")
_FLOAT32 = re.compile(r"sgemm|f32f32_f32f32|gemm\w*_kernel<float|^Cijk_\w+_(?:S_B|SB)_")
_MATRIX_UNITS = re.compile(r"tf32|tensorop|wmma|s1688|s884|bf16|fp16|half|_MX_", re.IGNORECASE)
_FIRST_WITH_MATRIX_UNITS = 7  # of the compute capabilities

Totals = dict[tuple[str, str], tuple[int, int]]
"""The count and the nanoseconds, by name and kind."""


def kind_of(name: str) -> int:
    """A template's arguments, and a fused kernel's list of operators, name more than the kernel does."""
    if fused := _FUSED.match(name):
        name = fused[0]
    elif "elementwise_kernel" in name:
        name = "copy" if "copy_kernel" in name else "elementwise"
    return next(kind for kind, pattern in enumerate(_COMPILED) if pattern.search(name))


def kinds_of(trace: Trace, names: Index) -> Index:
    codes, inverse = np.unique(names, return_inverse=True)
    return np.array([kind_of(trace.names[code]) for code in codes.tolist()], np.intp)[inverse]


def kinds_of_work(trace: Trace) -> Index:
    """Where a kernel's name does not say that it multiplies, the operator that launched it does."""
    kinds = np.where(trace.is_copy, COPY, kinds_of(trace, trace.work["name"]))
    if (unknown := kinds == OTHER).any():
        operators = np.append(trace.operators.rows["name"], 0)[trace.launched_in(trace.operators, unknown)]
        theirs = kinds_of(trace, operators)
        kinds[unknown] = np.where(np.isin(theirs, (ATTENTION, CONVOLUTION, PRODUCT)), theirs, OTHER)
    return kinds


def in_float32(trace: Trace, kinds: Index) -> Mask:
    """Which kernels multiply matrices in float32, on a device whose matrix units would be faster."""
    majors = [own.compute_major for own in trace.document.device_properties or () if own.compute_major]
    has_units = max(majors, default=_FIRST_WITH_MATRIX_UNITS) >= _FIRST_WITH_MATRIX_UNITS
    is_plain = trace.matching(_FLOAT32, trace.work) & ~trace.matching(_MATRIX_UNITS, trace.work)
    is_slow: Mask = is_plain & (kinds == PRODUCT) & has_units
    return is_slow


def totals_of(trace: Trace, kinds: Index) -> Totals:
    """Without a device the operators are the kernels, each less the time of those that it calls."""
    rows = trace.work if len(trace.work) else trace.operators.rows
    ns = (rows["end"] - rows["begin"]).astype(float)
    if not len(trace.work):
        ns = np.maximum(ns - np.bincount(trace.operators.parents + 1, ns, len(ns) + 1)[1:], 0)
        kinds = kinds_of(trace, rows["name"])
    keys, inverse, counts = np.unique(
        rows["name"] * len(KINDS) + kinds, return_inverse=True, return_counts=True
    )
    sums = zip(keys.tolist(), counts.tolist(), np.bincount(inverse, ns).tolist(), strict=True)
    return {(trace.names[key // len(KINDS)], KINDS[key % len(KINDS)]): (n, int(own)) for key, n, own in sums}


def costliest(by_rank: Iterable[Totals]) -> tuple[Kernel, ...] | None:
    """Summed over the ranks."""
    sums: Totals = {}
    for totals in by_rank:
        for key, (count, ns) in totals.items():
            before = sums.get(key, (0, 0))
            sums[key] = before[0] + count, before[1] + ns
    whole = max(sum(ns for _, ns in sums.values()), 1)
    listed = sorted(sums.items(), key=lambda entry: -entry[1][1])[:MAX_LISTED]
    return tuple(Kernel(*key, count, ns / 1e6, ns / whole) for key, (count, ns) in listed) or None
