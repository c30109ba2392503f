"""Seeded random collectives, whose right results are worked out on Python's own numbers.

Every rank draws the same case and all ranks' inputs, then lays its own tensors out in its own way.
"""

import functools
import math
import operator
import random
from fractions import Fraction

import torch

from rankwise.accelerator import get_accelerator

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32]
DTYPES = [*FLOATS, *INTEGERS, torch.uint64, torch.bool, torch.complex64]
REDUCING = ["all_reduce", "inference_all_reduce", "all_reduce_coalesced", "reduce"]
REDUCING += ["reduce_scatter", "reduce_scatter_tensor"]
MOVING = ["broadcast", "all_gather", "all_gather_into_tensor", "all_gather_coalesced", "gather", "scatter"]
MOVING += ["all_to_all", "all_to_all_single", "send", "batch_isend_irecv"]
BITWISE = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}
WIDTH = 2  # of every tensor, so that it can be transposed


def reductions_of(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG"]
    if dtype.is_floating_point:
        return ["SUM", "AVG", "AVG", "PRODUCT", "MIN", "MAX"]
    ordered = {torch.uint64: [], torch.bool: ["MIN", "MAX"]}.get(dtype, ["AVG", "AVG", "AVG", "MIN", "MAX"])
    return ["SUM", "PRODUCT", *BITWISE, *ordered]


def draw_column(rng, dtype, op, size):
    """One element of each rank. Sums and products of floats are exact, so that their order cannot matter."""
    if dtype == torch.bool:
        return [rng.random() < 0.5 for _ in range(size)]
    if dtype.is_complex:
        return [complex(size * rng.randint(-9, 9), size * rng.randint(-9, 9)) for _ in range(size)]
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        pool = [low, low + 1, high, high - 1, 0, 1, max(low, -1), rng.randint(low, high)]
        return [rng.choice(pool)] * size if rng.random() < 0.2 else rng.choices(pool, k=size)
    limits, small = torch.finfo(dtype), [-2.0, -1.0, 0.0, 0.5, 1.0]
    extremes = [limits.max, -limits.max, limits.smallest_normal, math.inf, -math.inf, math.nan]
    if op == "AVG" and rng.random() < 0.5:
        # The largest power of two, since the order in which other sums are rounded is the backend's own.
        return [rng.choice([*extremes[2:], 2.0 ** (math.frexp(limits.max)[1] - 1)])] * size
    if op == "AVG":
        return [size * rng.choice([-1.0, 0.0, 1.0, 2.0]) for _ in range(size)]
    return rng.choices(small * 3 + extremes[3:] if op in ("SUM", "PRODUCT") else small + extremes, k=size)


def fold(op, column, dtype):
    if dtype == torch.bool:
        return sum(column) % 2 == 1 if op == "BXOR" else (any if op in ("SUM", "MAX", "BOR") else all)(column)
    is_integer = isinstance(column[0], int)
    if op in ("MIN", "MAX"):
        return math.nan if any(value != value for value in column) else (min if op == "MIN" else max)(column)
    if op == "AVG":
        if is_integer:
            return math.trunc(Fraction(sum(column), len(column)))
        return column[0] if all(value is column[0] for value in column) else sum(column) / len(column)
    total = functools.reduce({"SUM": operator.add, "PRODUCT": operator.mul, **BITWISE}[op], column)
    if not is_integer:
        return total
    return (total - torch.iinfo(dtype).min) % 2 ** torch.iinfo(dtype).bits + torch.iinfo(dtype).min


class Placed:
    """Values in a view of a larger tensor, whose other elements no call may touch."""

    def __init__(self, rng, values, dtype, plain):
        self.dtype, rows = dtype, len(values) // WIDTH
        layouts = {
            "contiguous": lambda base: base.view(-1)[3 : 3 + rows * WIDTH].view(rows, WIDTH),
            "columns": lambda base: base[:rows, 1::2],
            "rows": lambda base: base[: 2 * rows : 2, :WIDTH],
            "transposed": lambda base: base.view(-1)[: rows * WIDTH].view(WIDTH, rows).t(),
        }
        self.layout = "contiguous" if plain else rng.choice([*layouts, "contiguous"])
        lazy = not plain and rng.random() < 0.3 and get_accelerator().name == "cpu"
        self._sign = torch.clone
        if lazy and dtype in (torch.float64, torch.float32, torch.complex64):
            self._sign = torch.conj if dtype.is_complex else torch._neg_view
        self._view = layouts[self.layout]
        self._base = self._filled(values).to(get_accelerator().current_device_name())
        self.tensor = self._view(self._base if self._sign is torch.clone else self._sign(self._base))
        self.expected = values

    def _filled(self, values):
        rows = len(values) // WIDTH
        base = torch.ones(2 * rows + 2, 2 * WIDTH).to(self.dtype)
        data = torch.tensor(values, dtype=self.dtype).view(rows, WIDTH)
        self._view(base).copy_(self._sign(data))
        return base

    def fault(self):
        found, wanted = (base.flatten().tolist() for base in (self._base.cpu(), self._filled(self.expected)))
        if all(a == b or (a != a and b != b) for a, b in zip(found, wanted, strict=True)):
            return None
        return f"a {self.layout} view ({self._sign.__name__}) lies in {found}, where {wanted} is right"


class Case:
    """One call on one group, through `api`: `rankwise.comm` or `torch.distributed`."""

    def __init__(self, seed, api, groups, rank, dtypes):
        rng = self.rng = random.Random(seed)
        self.api, self.own_rng, self.placed = api, random.Random(f"{seed} {rank}"), []
        self.members, self.group = rng.choice(groups)
        self.name = rng.choice([name for name in 2 * REDUCING + MOVING if self._is_offered(name)])
        self.dtype = rng.choice(dtypes)
        if api is torch.distributed and self.dtype.is_complex:
            self.dtype = torch.float32  # it refuses a conjugate before any backend sees it
        self.op = rng.choice(reductions_of(self.dtype)) if self.name in REDUCING else None
        self.size, self.async_op = len(self.members), rng.random() < 0.5
        self.root, self.count = rng.randrange(self.size), WIDTH * rng.choice([0, 1, 1, 2, 3, 19])
        self.rank = self.members.index(rank) if rank in self.members else None
        self.plain = rng.random() < 0.2
        columns = [draw_column(rng, self.dtype, self.op, self.size) for _ in range(self.size * self.count)]
        self.data = [[column[member] for column in columns] for member in range(self.size)]
        self.reduced = self.op and [fold(self.op, column, self.dtype) for column in columns]

    def _is_offered(self, name):
        if name in ("send", "batch_isend_irecv"):
            return len(self.members) > 1
        return self.api is not torch.distributed or not ("inference" in name or "coalesced" in name)

    def __str__(self):
        return f"{self.name} ({self.op}) of {self.dtype} on {self.members}, async_op={self.async_op}"

    def run(self):
        """Make the call, and return what was wrong with it."""
        if self.rank is None:
            return []
        options = {"group": self.group, "async_op": self.async_op}
        options |= {"op": getattr(self.api.ReduceOp, self.op)} if self.op else {}
        if self.name in ("send", "batch_isend_irecv"):
            works = self._messages()
        else:
            works = [getattr(self.api, self.name)(*self._arguments(), **options)]
        for work in filter(None, works):
            work.wait()
        return [fault for placed in self.placed if (fault := placed.fault())]

    def _tensor(self, before, after=None):
        """Holds `before`, and must afterwards hold `after`. Without `before` it is an output."""
        start = [False if self.dtype == torch.bool else 7] * len(after) if before is None else before
        self.placed.append(Placed(self.own_rng, start, self.dtype, self.plain))
        self.placed[-1].expected = before if after is None else after
        return self.placed[-1].tensor

    def _part(self, values, member):
        return values[member * self.count : (member + 1) * self.count]

    def _arguments(self):
        tensor, part, everyone = self._tensor, self._part, range(self.size)
        own, is_root, root = self.data[self.rank], self.rank == self.root, self.members[self.root]
        incoming = [part(values, self.rank) for values in self.data]
        match self.name:
            case "all_reduce" | "inference_all_reduce":
                return [tensor(own, self.reduced)]
            case "all_reduce_coalesced":
                return [[tensor(part(own, member), part(self.reduced, member)) for member in everyone]]
            case "reduce":
                return tensor(own, self.reduced if is_root else own), root
            case "reduce_scatter":
                return tensor(None, part(self.reduced, self.rank)), [tensor(part(own, m)) for m in everyone]
            case "reduce_scatter_tensor":
                return tensor(None, part(self.reduced, self.rank)), tensor(own)
            case "broadcast":
                return tensor(own, self.data[self.root]), root
            case "all_gather":
                return [tensor(None, values) for values in self.data], tensor(own)
            case "all_gather_into_tensor":
                return tensor(None, joined(self.data)), tensor(own)
            case "all_gather_coalesced":
                return [tensor(None, joined(self.data)) for _ in "ab"], [tensor(own) for _ in "ab"]
            case "gather":
                return tensor(own), [tensor(None, values) for values in self.data] if is_root else None, root
            case "scatter":
                inputs = [tensor(part(own, member)) for member in everyone] if is_root else None
                return tensor(None, incoming[self.root]), inputs, root
            case "all_to_all":
                return [tensor(None, values) for values in incoming], [tensor(part(own, m)) for m in everyone]
            case "all_to_all_single":
                return tensor(None, joined(incoming)), tensor(own)

    def _messages(self):
        api, before, after = self.api, (self.rank - 1) % self.size, (self.rank + 1) % self.size
        sent = self._tensor(self.data[self.rank]), self.members[after], self.group
        received = self._tensor(None, self.data[before]), self.members[before], self.group
        if self.name == "send":
            return [api.isend(*sent), api.irecv(*received)][::-1]
        return api.batch_isend_irecv([api.P2POp(api.irecv, *received), api.P2POp(api.isend, *sent)])


def joined(parts):
    return [value for part in parts for value in part]


def faults(api, seeds, dtypes=DTYPES):
    """Call this on every rank of a job of three."""
    rank = api.get_rank()
    groups = [(members, api.new_group(members)) for members in ([0, 2], [1, 2], [1])]
    found = []
    for seed in seeds:
        case = Case(seed, api, [([0, 1, 2], None)] * 4 + groups, rank, dtypes)
        try:
            found += [f"seed {seed}, {case}: {fault}" for fault in case.run()]
        except Exception as error:
            raise AssertionError(f"seed {seed}, {case}: {[p.layout for p in case.placed]}") from error
    api.barrier()
    for members, group in groups:
        if rank in members:
            api.destroy_process_group(group)
    return found
