"""For the analyzer's tests: metrics that any process can import, and a plain-Python model of the files."""

import contextlib
import multiprocessing
import struct
from pathlib import Path
from unittest import mock

import numpy as np
import torch

PER_SAMPLE, TOTAL = "single_value_per_sample", "accumulate_value_over_samples"
SAMPLES = Path(__file__).parents[1] / "analyzer" / "samples"

_CODES = {"B": 1, "b": 2, "h": 3, "i": 4, "q": 5, "H": 6, "I": 7, "Q": 8, "f": 32, "d": 64}


def same(batch):
    return batch


def add_up(batch):
    return batch.sum(0)


def length(batch):
    return (batch != 0).sum(1)


def histogram(batch):
    return torch.bincount(batch[batch != 0], minlength=10)


def metrics(**functions):
    """An analyzer's three lists. A function given as `(function,)` is a total."""
    return {
        "metric_names": list(functions),
        "metric_functions": [f[0] if isinstance(f, tuple) else f for f in functions.values()],
        "metric_types": [TOTAL if isinstance(f, tuple) else PER_SAMPLE for f in functions.values()],
    }


def tokens(count, seed=0):
    """Rows of 8 tokens below 10, padded with zeros."""
    generator = np.random.default_rng(seed)
    rows = generator.integers(1, 10, (count, 8))
    return torch.from_numpy(rows * (np.arange(8) < generator.integers(1, 9, (count, 1))))


def rows(folder, metric, kind):
    from rankwise.analyzer import IndexedDataset

    return [row.tolist() for row in IndexedDataset(Path(folder, metric, f"{metric}_{kind}"))]


def tree(folder, pattern="**/*"):
    """The bytes of every file below a folder, hidden ones too."""
    files = (path for path in Path(folder).glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def output(folder):
    """The same without part files."""
    return tree(folder, "*/*")


@contextlib.contextmanager
def start_method(name):
    earlier = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(name, force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(earlier, force=True)


@contextlib.contextmanager
def unflushed():
    """For tests of many runs. Flushing is half of a small run, and only a power cut could tell."""
    with mock.patch("os.fsync"):
        yield


def outcome(function):
    """What a call raised, as its type's bases and its message, or None."""
    try:
        function()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__], str(error)
    return None


def narrowest(numbers):
    """The `struct` letter of the first type that takes them all."""
    for letter in "bhiq" if min(numbers) < 0 else "BHIQ":
        with contextlib.suppress(struct.error):
            struct.pack(f"<2{letter}", min(numbers), max(numbers))
            return letter
    raise OverflowError


def pair(name, table, letter, documents=2):
    """The two files that hold these rows."""
    magic = b"RWFLOAT\0\0" if letter in "fd" else b"MMIDIDX\0\0"
    data, starts = b"", []
    for row in table:
        starts.append(len(data))
        data += struct.pack(f"<{len(row)}{letter}", *row)
    count = len(table)
    index = magic + struct.pack("<QBQQ", 1, _CODES[letter], count, documents)
    index += struct.pack(f"<{count}i{count}q", *map(len, table), *starts)
    index += struct.pack(f"<{documents}q", 0, *[count] * (documents - 1))
    return {f"{name}.bin": data, f"{name}.idx": index}


def expected_index(name, values, ids=None, *, distributed, letter=None):
    """The files of a per-sample metric."""
    ids = list(range(len(values)) if ids is None else ids)
    distinct = sorted(set(values))
    groups = [[sample for sample, own in zip(ids, values, strict=True) if own == value] for value in distinct]
    if distributed:
        groups = [sorted(group) for group in groups]
    step = max(1, len(groups) // 100)
    merged = [[i for group in groups[at : at + step] for i in group] for at in range(0, len(groups), step)]
    letter, wide = letter or narrowest(values), narrowest([*ids, 0, len(values) - 1])
    prefix, documents = f"{name}/{name}_", 2 if distributed else 3
    return (
        pair(f"{prefix}sample_to_metric", [[value] for value in values], letter, documents)
        | pair(f"{prefix}index_to_metric", [[value] for value in distinct], letter, documents)
        | pair(f"{prefix}index_to_sample", groups, narrowest(ids) if distributed else wide, documents)
        | pair(f"{prefix}index_to_sample_percentile_merged", merged, wide)
    )


def expected_total(name, total, letter=None):
    return pair(f"{name}/{name}_metric_value", [total], letter or narrowest(total))


def expected_for_tokens(table, *, distributed):
    """The files for `metrics(seqlen=length, hist=(histogram,))`."""
    table = table.tolist()
    lengths = [len(row) - row.count(0) for row in table]
    counts = [0] + [sum(row.count(token) for row in table) for token in range(1, 10)]
    return expected_index("seqlen", lengths, distributed=distributed) | expected_total("hist", counts)


def refuse_a_fork(batch):
    """`length`, as if on a GPU that the parent process had initialized. The message is torch's."""
    if type(multiprocessing.current_process()).__name__ == "ForkProcess":
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, ..."
        )
    return length(batch)


def on_device(batch):
    from rankwise.accelerator import get_accelerator

    return batch.to(get_accelerator().current_device_name())
