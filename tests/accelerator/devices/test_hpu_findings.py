"""On the fake Gaudi, a job gets phases from a sample of its steps, its lines, and the bridge's reasons."""

import sys
import time
import types

import pytest
import torch

import rankwise.comm as dist
from rankwise.accelerator import DeviceReport, get_accelerator
from support import gaudi, vendors

pytestmark = vendors.needs_sim


class Data(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def summaries(lazy):
    card, found = gaudi.install(lazy=lazy), {}
    dist.init_distributed(verbose=False)
    dist.configure(enabled=True)
    model, card.queues.matmul_seconds = torch.nn.Linear(4, 4).to("hpu"), 0.01
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for case in ("loader", "recompile", "cpu_fallback"):
        get_accelerator().synchronize()  # the fake card takes up the host's time only after a wait
        dist.reset_log()
        for step, _ in enumerate(torch.utils.data.DataLoader(Data(0.1 * (case == "loader")))):
            loss = model(torch.ones(2, 4, device="hpu")).sum()
            if case == "recompile" and step % 3 == 0:
                card.compile_graph(0.25)
            if case == "cpu_fallback":
                card.fall_back("aten::_unique2")
            loss.backward()
            get_accelerator().mark_step()
            optimizer.step()
            get_accelerator().mark_step()
            loss.item()
        get_accelerator().synchronize()
        found[case] = dist.log_summary(show_straggler=True, return_dict=True, print_log=False)
    return found


@pytest.mark.live_verdict
@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
def test_a_slow_loader_recompiling_and_a_fallback_are_each_named(fresh_ranks, lazy):
    (found,) = fresh_ranks(1, DS_ACCELERATOR="").run(summaries, lazy)
    reasons = {case: {own["reason"]: own for own in summary["findings"]} for case, summary in found.items()}
    assert reasons["loader"]["no_workers"]["where"].endswith("in __getitem__")
    assert [own["cause"] for own in found["recompile"]["findings"]] == ["compile"]
    assert reasons["cpu_fallback"]["cpu_fallback"]["evidence"]["operators"] == "aten::_unique2"
    assert found["loader"]["steps"]["phases_ms"]["backward"] > 0
    assert found["loader"]["device"]["idle_share"] is None


def test_each_rank_reads_its_own_card(fresh_ranks):
    def read():
        gaudi.install()
        sys.modules["pyhlml"] = types.SimpleNamespace(
            hlmlInit=lambda: None,
            hlmlDeviceGetCount=lambda: 8,
            hlmlDeviceGetHandleByIndex=lambda index: index,
            hlmlDeviceGetModuleID=lambda card: 7 - card,
            hlmlDeviceGetUtilizationRates=lambda card: types.SimpleNamespace(aip=10 * card),
            hlmlDeviceGetClockInfo=lambda card, kind: 1200,
            hlmlDeviceGetMaxClockInfo=lambda card, kind: 1800,
            hlmlDeviceGetTemperature=lambda card, sensor: 90,
            hlmlDeviceGetCurrentClocksThrottleReasons=lambda card: 2,
        )
        return get_accelerator().device_report()

    clocks = {"clock_mhz": 1200, "max_clock_mhz": 1800, "temperature_c": 90, "throttled": ("temperature",)}
    counts = {"graph_compiles": 0, "graph_compile_seconds": 0, "allocator_retries": 0, "cpu_fallbacks": {}}
    expected = DeviceReport(utilization=0.3, **clocks, **counts)
    assert fresh_ranks(1, DS_ACCELERATOR="", HLS_MODULE_ID="4").run(read) == [expected]
