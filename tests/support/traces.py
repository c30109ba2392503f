"""Writes traces in torch.profiler's format, from a small model of a host that queues work on a device."""

import contextlib
import gzip
import itertools
import json

BF16 = "nvjet_sm90_tst_192x192_64x3_2x1_v_bz_coopB_NNN"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
HOST, MAIN, AUTOGRAD, COMPUTE, NETWORK = 4000, 4000, 4001, 7, 20
_OLD = {
    "cpu_op": "Operator", "user_annotation": "Operator", "cuda_runtime": "Runtime", "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
}  # fmt: skip


class Tracer:
    """Times are microseconds. `now` is the host's, and `streams` say until when the device has work."""

    def __init__(self, rank=0, world_size=1, runtime="cuda", stacks=False):
        self.events, self.now, self.streams, self.thread = [], 1000.0, {COMPUTE: 0.0, NETWORK: 0.0}, MAIN
        self.rank, self.world_size, self.runtime, self.stacks = rank, world_size, runtime, stacks
        self._links = itertools.count(1)

    def add(self, cat, name, begin, length, pid=HOST, tid=None, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": self.thread if tid is None else tid}
        self.events.append(event | {"ts": round(begin, 3), "dur": round(length, 3), "args": args})

    @contextlib.contextmanager
    def span(self, name, cat="user_annotation", **args):
        begin = self.now
        self.now += 0.1
        yield
        self.now += 0.1
        self.add(cat, name, begin, self.now - begin, **args)

    def function(self, name):
        return self.span(name, "python_function") if self.stacks else contextlib.nullcontext()

    def call(self, name, length=2.0, until=0.0):
        length, link = max(length, until - self.now), next(self._links)
        self.add("cuda_runtime", self.runtime + name, self.now, length, correlation=link)
        self.now += length
        return link

    def launch(self, name, length, stream=COMPUTE, cat="kernel", call="LaunchKernel", blocks=False, **args):
        begin = max(self.now + 2, self.streams[stream], self.streams[COMPUTE])
        self.streams[stream] = begin + length
        link = self.call(call, until=blocks * (begin + length))
        self.add(cat, name, begin, length, 0, stream, correlation=link, stream=stream, **args)
        return begin

    def operator(self, name="aten::mm", kernel=BF16, host=20.0, device=200.0):
        with self.span(name, "cpu_op"):
            self.now += host - 2.2
            self.launch(kernel, device)

    def item(self):
        with self.span("aten::item", "cpu_op"):
            self.launch("Memcpy DtoH (Device -> Pinned)", 1, cat="gpu_memcpy", call="MemcpyAsync")
            self.call("StreamSynchronize", until=self.streams[COMPUTE])

    def pageable_copy(self, length):
        with self.span("aten::to", "cpu_op"):
            name = "Memcpy HtoD (Pageable -> Device)"
            self.launch(name, length, cat="gpu_memcpy", call="MemcpyAsync", blocks=True)
            self.call("StreamSynchronize")

    def free(self, blocks, length):
        for _ in range(blocks):
            self.call("Free", until=max(self.now, self.streams[COMPUTE]) + length)

    def load(self, length, kind="_SingleProcessDataLoaderIter"):
        with self.span(f"enumerate(DataLoader)#{kind}.__next__"), self.function("data.py(12): __getitem__"):
            self.now += length

    def collective(
        self, length=0.0, until=0.0, group=("0", "default_pg"), ranks=None, blocks=True, op="allreduce"
    ):
        """It takes `length` from when this rank comes, or from `until`, which is when the last one does."""
        ranks = list(ranks or range(self.world_size))
        listed = str(ranks) if len(ranks) <= 30 else f"{str(ranks[:30])[:-1]}, ...]"
        args = {
            "Collective name": op, "In msg nelems": 2**20, "dtype": "Float", "Group size": len(ranks),
            "Process Group Name": group[0], "Process Group Description": group[1],
            "Process Group Ranks": listed,
        }  # fmt: skip
        inputs = {"Input Dims": [[2**20]], "Input type": ["float"]}
        with self.span("record_param_comms", "cpu_op", **args), self.span("nccl:all_reduce", **inputs):
            begin = max(self.now + 2, *self.streams.values())
            self.launch(ALL_REDUCE, max(until - begin, 0) + length, NETWORK)
        if blocks:
            self.wait()

    def wait(self):
        with self.span("record_param_comms", "cpu_op", **{"Collective name": "wait"}):
            self.streams[COMPUTE] = max(self.streams.values())

    def forward(self, layers=20, after_layer=lambda: None, **operator):
        with (
            self.function("model.py(30): forward"),
            self.function("torch/nn/modules/linear.py(124): forward"),
        ):
            for _ in range(layers):
                self.operator(**operator)
                after_layer()

    def backward(self, layers=20, **operator):
        self.thread = AUTOGRAD
        for _ in range(layers):
            with self.span("autograd::engine::evaluate_function: MmBackward0", "cpu_op"):
                self.operator(**operator)
        self.thread = MAIN

    def optimize(self):
        with self.span("Optimizer.step#SGD.step"):
            self.operator("aten::_foreach_add_", "multi_tensor_apply_kernel", device=100)

    def train(self, steps=3, first=10, before=None, after=None, after_layer=None, marks=True, **operator):
        with self.function("train.py(50): <module>"):
            for number in range(first, first + steps):
                with self.span(f"ProfilerStep#{number}") if marks else contextlib.nullcontext():
                    (before or id)(self)
                    self.forward(after_layer=lambda: (after_layer or id)(self), **operator)
                    self.backward(**operator)
                    (after or id)(self)
                    self.optimize()
            self.call("DeviceSynchronize", until=max(self.streams.values()))
        return self

    def document(self, year=2026):
        events, found = self.events, {"schemaVersion": 1, "baseTimeNanoseconds": 1_790_000_000 * 10**9}
        found["deviceProperties"] = [{"id": 0, "name": "A GPU", "computeMajor": 9}]
        found["distributedInfo"] = {"backend": "nccl", "rank": self.rank, "world_size": self.world_size}
        if year == 2021:
            del found["baseTimeNanoseconds"], found["distributedInfo"]
            events = [
                own
                | {"cat": _OLD[own["cat"]], "ts": round(own["ts"]) + 1_623 * 10**12, "tid": str(own["tid"])}
                for own in events
            ]
        else:  # a label appears again on the device's track
            steps = [own for own in events if own["name"].startswith("ProfilerStep")]
            events = events + [
                own | {"cat": "gpu_user_annotation", "pid": 0, "tid": COMPUTE} for own in steps
            ]
        return found | {"traceEvents": [*events, {"ph": "M", "name": "process_name", "pid": 0, "ts": 0}]}

    def save(self, path, year=2026):
        return save(path, self.document(year))


def save(path, document):
    data = json.dumps(document).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path
