"""One rank of `rankwise bench --health`: times its device and its links, and on rank 0 prints the result."""

import argparse
import json
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from rankwise import comm
from rankwise._common import words
from rankwise.accelerator import get_accelerator
from rankwise.cli._bench.verdict import Pair, Verdict, judge, ranks_by_host, schedule

# Passes go on beyond the fewest only while something looks slow, to give it more chances to be fast.
_FEWEST_PASSES, _MOST_PASSES = 3, 9
_DEVICE_SECONDS, _LINK_SECONDS = 0.1, 0.025
_SMALLEST_MATRIX, _LARGEST_MATRIX = 256, 8192
_MIN_BYTES, _MAX_BYTES_ON_CPU, _MAX_BYTES_ON_DEVICE = 256 << 10, 64 << 20, 256 << 20
_MOST_LINES = 16
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def check_health(options: argparse.Namespace, job: dict[str, Any], hosts: list[str]) -> int:
    """Returns the exit status: 3 if a rank is slow, and 1 if a transfer changed its data."""
    rank, rounds = comm.get_rank(), schedule(hosts)
    if rank == 0 and not options.json:
        print(", ".join(f"{key} {value}" for key, value in job.items()), flush=True)
    device, link = _DeviceTest(), _LinkTest(options.min_bytes, options.max_bytes)
    devices: list[list[float]] = [[] for _ in hosts]
    links: dict[Pair, list[float]] = defaultdict(list)
    for passes in range(1, _MOST_PASSES + 1):
        results = _from_all((device.tflops(), link.gbps_by_partner(rounds)))
        for first, (tflops, own) in enumerate(results):
            devices[first].append(tflops)
            for second in (peer for peer in own if peer > first):
                links[first, second].append(min(own[second], results[second][1][first]))
        verdict = judge(hosts, devices, links)
        if passes >= _FEWEST_PASSES and not (verdict.slow or verdict.slow_links or verdict.unsteady):
            break

    slow = sorted({entry.rank for entry in verdict.slow})
    members = ranks_by_host(hosts)
    slow_hosts = [host for host, ranks in members.items() if set(ranks).issubset(slow)]
    wrong = [[sender, receiver] for receiver, found in enumerate(_from_all(link.wrong)) for sender in found]
    lines = _conclusions(verdict, hosts, slow_hosts, wrong)
    if rank == 0 and options.json:
        report = {"version": 1, **job, "slow_ranks": slow, "slow_hosts": slow_hosts, **asdict(verdict)}
        report |= {"wrong_links": wrong, "message": " ".join(lines), "passes": passes, **device.describe()}
        report["devices"] = [{"rank": r, "host": hosts[r], "tflops": max(v)} for r, v in enumerate(devices)]
        report["links"] = [{"ranks": pair, "gbps": max(speeds)} for pair, speeds in sorted(links.items())]
        print(json.dumps(report), flush=True)
    elif rank == 0:
        print(*_table(hosts, devices, links), "", *lines, sep="\n", flush=True)
    return 1 if wrong else 3 if slow else 0


class _DeviceTest:
    """Times the product of two square matrices, of one size and dtype on every rank."""

    def __init__(self) -> None:
        accelerator = get_accelerator()
        on_cpu = accelerator.name == "cpu"
        half = all(_from_all(not on_cpu and accelerator.is_bf16_supported()))
        self._dtype = torch.bfloat16 if half else torch.float32
        # Ranks that compute on one machine's CPUs take turns, even from different containers.
        machines = _from_all(_BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname())
        sharing = ranks_by_host(machines)
        self._turns = max(map(len, sharing.values())) if on_cpu else 1
        self._own_turn = sharing[machines[comm.get_rank()]].index(comm.get_rank()) if on_cpu else 0
        self._size = _SMALLEST_MATRIX
        while True:  # until a product takes long enough to hide the time of launching it
            self._matrix = torch.randn(self._size, self._size).to(
                accelerator.current_device_name(), self._dtype
            )
            self._product = torch.empty_like(self._matrix)
            self._seconds = min(_timed(self._multiply) for _ in range(3))
            if min(_from_all(self._seconds)) >= 1e-3 or self._size == _LARGEST_MATRIX:
                break
            self._size *= 2

    def describe(self) -> dict[str, object]:
        return {"matrix_size": self._size, "dtype": str(self._dtype).removeprefix("torch.")}

    def tflops(self) -> float:
        calls, seconds = max(1, round(_DEVICE_SECONDS / self._seconds)), 0.0
        for turn in range(self._turns):
            comm.barrier()
            if turn == self._own_turn:
                seconds = _timed(self._multiply, calls)
        return 2 * self._size**3 * calls / seconds / 1e12

    def _multiply(self) -> None:
        torch.matmul(self._matrix, self._matrix, out=self._product)
        get_accelerator().mark_step()


class _LinkTest:
    """Times two ranks that send to each other at once. The message grows until it takes long enough."""

    def __init__(self, min_bytes: int | None, max_bytes: int | None) -> None:
        # torch's gloo sends only host memory.
        self._device = "cpu" if comm.get_backend() == "gloo" else get_accelerator().current_device_name()
        usual = _MAX_BYTES_ON_CPU if self._device == "cpu" else _MAX_BYTES_ON_DEVICE
        self._largest = max_bytes or max(usual, min_bytes or 0)
        self._smallest = min_bytes or min(_MIN_BYTES, self._largest)
        # float32, which every backend sends unchanged. All ranks send the same, so each can check its own.
        generator = torch.Generator().manual_seed(0)
        self._sent = torch.randint(
            1, 1 << 24, (self._largest // 4,), generator=generator, dtype=torch.float32
        )
        self._sent = self._sent.to(self._device)
        self._received = torch.empty_like(self._sent)
        self.wrong: set[int] = set()  # the ranks from which wrong data arrived

    def gbps_by_partner(self, rounds: list[list[Pair]]) -> dict[int, float]:
        rank, speeds = comm.get_rank(), {}
        for pairs in rounds:
            comm.barrier()
            for peer in (sum(pair) - rank for pair in pairs if rank in pair):
                speeds[peer] = self._gbps(peer)
        return speeds

    def _gbps(self, peer: int) -> float:
        nbytes = self._smallest
        self._slower_of(0, peer)  # opens the connection
        while True:
            sent, received = self._sent[: nbytes // 4], self._received[: nbytes // 4].zero_()
            seconds = self._exchange_seconds(sent, received, peer)
            if seconds >= _LINK_SECONDS or nbytes == self._largest:
                seconds = min(seconds, self._exchange_seconds(sent, received, peer))  # it may have been noise
            if seconds >= _LINK_SECONDS or nbytes == self._largest:
                break
            nbytes = min(4 * nbytes, self._largest)
        if not torch.equal(sent, received):
            self.wrong.add(peer)
        return 8 * sent.nbytes / seconds / 1e9

    def _exchange_seconds(self, sent: torch.Tensor, received: torch.Tensor, peer: int) -> float:
        self._slower_of(0, peer)  # both start together
        return self._slower_of(_timed(lambda: _exchange(sent, received, peer)), peer)

    def _slower_of(self, seconds: float, peer: int) -> float:
        """The longer of the two ranks' times. Both get the same number, and so choose the same next size."""
        own = torch.tensor([seconds], dtype=torch.float32).to(self._device)
        _exchange(own, theirs := torch.empty_like(own), peer)
        return max(own.item(), theirs.item())


def _exchange(sent: torch.Tensor, received: torch.Tensor, peer: int) -> None:
    batch: list[Any] = [comm.P2POp(comm.isend, sent, peer), comm.P2POp(comm.irecv, received, peer)]
    # Opposite orders, for a backend that runs a batch one call after the other.
    for work in comm.batch_isend_irecv(batch if comm.get_rank() < peer else batch[::-1]):
        work.wait()


def _timed(call: Callable[[], object], times: int = 1) -> float:
    accelerator = get_accelerator()
    accelerator.mark_step()
    accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        call()
    accelerator.mark_step()
    accelerator.synchronize()
    return time.perf_counter() - start


def _from_all(value: Any) -> list[Any]:
    values = [None] * comm.get_world_size()
    comm.all_gather_object(values, value)
    return values


def _table(hosts: list[str], devices: list[list[float]], links: dict[Pair, list[float]]) -> list[str]:
    """Each rank's best figures."""
    best: dict[tuple[int, bool], float] = {}
    for pair, speeds in links.items():
        for key in ((rank, hosts[pair[0]] == hosts[pair[1]]) for rank in pair):
            best[key] = max(best.get(key, 0), *speeds)
    width = max(map(len, ["host", *hosts]))
    lines = [f"rank  {'host':{width}}  matmul (TFLOP/s)  within host (Gb/s)  between hosts (Gb/s)"]
    for rank, host in enumerate(hosts):
        inner, outer = (f"{best[rank, same]:.2f}" if (rank, same) in best else "-" for same in (True, False))
        lines.append(f"{rank:4}  {host:{width}}  {max(devices[rank]):16.3f}  {inner:>18}  {outer:>20}")
    return lines


def _conclusions(
    verdict: Verdict, hosts: list[str], slow_hosts: list[str], wrong: list[list[int]]
) -> list[str]:
    def pairs(found: list[Any]) -> str:
        more = [f"{len(found) - _MOST_LINES} more"] * (len(found) > _MOST_LINES)
        return words.listed([f"{first}-{second}" for first, second in found[:_MOST_LINES]] + more)

    lines = [f"Data arrived changed between ranks {pairs(wrong)}. Do not train over these links."] * bool(
        wrong
    )
    shares = defaultdict(list)
    for entry in verdict.slow:
        shares[hosts[entry.rank], entry.test].append((entry.rank, entry.speed / entry.peers))
    for (host, test), found in shares.items():
        share = statistics.median(share for _, share in found)
        who = words.ranks(rank for rank, _ in found)
        lines.append(f"Slow {test}: {who} on {host}, at {share:.0%} of the peers' speed.")
    if slow_hosts:
        lines.append(f"Slow on every rank, and best left out of the job: {words.listed(slow_hosts)}.")
    if verdict.slow_links:
        lines.append(
            f"Transfers between ranks {pairs(verdict.slow_links)} are slower than others, but no one rank is "
            "to blame: look at the path between them."
        )
    if verdict.unsteady:
        lines.append(
            f"{words.ranks(verdict.unsteady).capitalize()}: slow in most passes, but not in all. "
            "Stop other work on the host, and test again."
        )
    if not lines and len(hosts) > 1:
        lines.append("No rank is slower than the peers that it could be compared with.")
    return lines + [f"The only {test} has no peer, so it was not judged." for test in verdict.not_compared]
