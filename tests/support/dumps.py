"""Flight recorder dumps: synthetic ones in the older NCCL backend's form, and real ones of a running rank."""

import json
import pickle
import time

FRAMES = [
    {"name": "all_reduce", "filename": "/env/site-packages/torch/distributed/distributed_c10d.py", "line": 9},
    {"name": "<module>", "filename": "/code/train.py", "line": 30},
]
EPOCH = 1_767_225_600 * 10**9


class Dump:
    """One rank's. `groups` maps each description to the members, the world first; a name is a position."""

    def __init__(self, rank, groups, began=EPOCH):
        self.rank, self.entries, self.status, self.began = rank, [], {}, began
        self.groups = {
            text: (str(at), list(own)) for at, (text, own) in enumerate(groups.items()) if rank in own
        }
        self.counts = {text: {"collective_seq_id": 0, "p2p_seq_id": 0} for text in self.groups}

    def add(self, op="all_reduce", group="default_pg", state="completed", peer=None, size=4, *, counts=True):
        (name, members), own, key = self.groups[group], self.counts[group], "collective_seq_id"
        if peer is not None or op == "coalesced":
            key = "p2p_seq_id"
        if peer is not None:
            op += f" {members.index(self.rank)}{'->' if op == 'send' else '<-'}{members.index(peer)}"
        own[key] += counts
        pg_id, now = list(self.groups).index(group), self.began + len(self.entries) * 10**6
        status = self.status.setdefault(str(pg_id), {"enqueued": -1, "started": -1, "completed": -1})
        status.update(enqueued=own[key], **{state: own[key]} if state != "scheduled" else {})
        self.entries.append(
            {
                "frames": list(FRAMES), "record_id": len(self.entries), "pg_id": pg_id,
                "process_group": (name, group), "thread_name": "python", "thread_id": "1", **own,
                "op_id": len(self.entries), "profiling_name": f"nccl:{op}", "time_created_ns": now,
                "input_sizes": [[size]], "input_dtypes": ["Float"], "output_sizes": [[size]],
                "output_dtypes": ["Float"], "state": state, "time_discovered_started_ns": None,
                "time_discovered_completed_ns": now if state == "completed" else None,
                "retired": state == "completed", "timeout_ms": 600_000, "is_p2p": peer is not None,
            }
        )  # fmt: skip
        return self

    def stuck(self, op="all_reduce", group="default_pg", **fields):
        return self.add(op, group, "scheduled", **fields)

    def batch(self, group, state, *messages):
        for at, (op, peer) in enumerate(messages):
            self.stuck(op, group, peer=peer, counts=at == 0)
        return self.add("coalesced", group, state, counts=False)

    def content(self, only_unfinished=False):
        used = [own for at, own in enumerate(self.groups.items()) if str(at) in self.status]
        return {
            "version": "2.10",
            "pg_config": {
                name: {"name": name, "desc": text, "ranks": str(own)} for text, (name, own) in used
            },
            "pg_status": {
                key: {f"last_{field}_collective": number for field, number in own.items()}
                for key, own in self.status.items()
            },
            "entries": [own for own in self.entries if not (only_unfinished and own["retired"])],
        }


def as_xccl(dumps):
    """XCCL retires an entry as it queues the call, before it can have ended, and never looks at it again."""
    for dump in dumps:
        for entry, following in zip(dump.entries, [*dump.entries[1:], None], strict=True):
            in_batch = following and all(
                entry[key] == following[key] for key in ("pg_id", "collective_seq_id", "p2p_seq_id")
            )
            entry["profiling_name"] = entry["profiling_name"].replace("nccl", "xccl")
            entry.update(state="scheduled", retired=not in_batch, time_discovered_completed_ns=None)
        for status in dump.status.values():
            status.update(completed=status["enqueued"], started=-1)
    return dumps


def write(folder, dumps, pattern="trace_{}", only_unfinished=False):
    folder.mkdir(parents=True, exist_ok=True)
    for dump in dumps:
        content = dump.content(only_unfinished)
        data = json.dumps(content).encode() if pattern.endswith(".json") else pickle.dumps(content)
        (folder / pattern.format(dump.rank)).write_bytes(data)
    return folder


def write_real(folder, backend):
    """This rank's dumps, as a pickle and as JSON, whole and with only the unfinished calls."""
    import torch

    time.sleep(1.5)  # NCCL's watchdog takes up to a second to notice that a call has ended
    c10d, rank = torch._C._distributed_c10d, torch.distributed.get_rank()
    name, options = "_dump_fr_trace", {}
    if backend == "nccl":
        name, options = (
            ("_dump_nccl_trace", {}) if torch.__version__ < (2, 15) else (name, {"backend": "nccl2"})
        )
    for form, suffix in (("", ""), ("_json", ".json")):
        for only_active in (False, True):
            path = folder / f"{'active' if only_active else 'whole'}{form}" / f"trace_{rank}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(getattr(c10d, name + form)(onlyActive=only_active, **options))
