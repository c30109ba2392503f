"""Real programs that come close to a reason and do not have it, and advice that depends on the host."""

import contextlib
import gc
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.summary import plain
from rankwise.logging._storage.reader import read_run
from support import synthetic
from support.ranks import Ranks

EPOCHS, STEPS = 4, 8


class Model(nn.Linear):
    def __init__(self, size=4, seconds=0.05):
        super().__init__(size, size)
        self.seconds = seconds

    def forward(self, batch=None):
        time.sleep(self.seconds)
        return super().forward(torch.ones(self.in_features) if batch is None else batch)


def train(model, step=None, after_epoch=lambda: None, batches=range(STEPS)):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(EPOCHS):
        for _ in batches:
            step() if step else model().sum().backward()
            optimizer.step()
        after_epoch()


def collect_in_each_epoch():
    gc.freeze()  # on a loaded machine, going through torch's own objects takes as long as these epochs
    train(Model(), after_epoch=gc.collect)


def collect_in_each_step():
    gc.freeze()
    model, _alive = Model(seconds=0), [[] for _ in range(300_000)]
    train(model, lambda: (model().sum().backward(), gc.collect()))


def automatic_collections():
    model, _alive = Model(seconds=0), []
    gc.set_threshold(700, 1, 1)
    train(model, lambda: (model().sum().backward(), _alive.append([[] for _ in range(20_000)])))


def compile_at_the_start():
    model, loss_of = Model(), torch.compile(lambda out: out.tanh().sum(), backend="eager")
    train(model, lambda: loss_of(model()).backward())


def accumulate(syncs=False):
    model = DistributedDataParallel(Model(1024, 0))

    def step():
        for part in range(3):
            with contextlib.nullcontext() if syncs or part == 2 else model.no_sync():
                model().sum().backward()

    train(model, step)


def accumulate_for_two_optimizers():
    model = DistributedDataParallel(Model(1024, 0))
    optimizers = [torch.optim.SGD([own], 1e-3) for own in model.parameters()]
    for _ in range(16):
        for _ in range(2):
            model().sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def gan():
    generator, critic = (DistributedDataParallel(Model(512, 0)) for _ in range(2))
    optimizers = [torch.optim.SGD(own.parameters(), 1e-5) for own in (critic, generator)]
    for _ in range(16):
        for is_generators in (False, False, True):
            with torch.set_grad_enabled(is_generators):
                fake = generator()
            critic(fake).mean().backward()
            optimizers[is_generators].step()


def save_in_the_background():
    class SlowDisk(io.BytesIO):
        def flush(self):
            time.sleep(0.4)

    model = Model()
    train(model, after_epoch=lambda: threading.Thread(target=torch.save, args=(1, SlowDisk())).start())


def retain_graph():
    model = Model()

    def step():
        out = model()
        out.sum().backward(retain_graph=True)
        out.square().sum().backward(retain_graph=True)

    train(model, step)


def keep_workers(keeps=True):
    options = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: time.sleep(0.5)}
    train(Model(), batches=DataLoader(range(STEPS), num_workers=1, persistent_workers=keeps, **options))


def check_calls():
    """Without DDP, which crashes torch 2.13 in this mode on gloo."""
    model = Model(seconds=0)
    train(model, lambda: (model().sum().backward(), [dist.all_reduce(torch.ones(2**16)) for _ in range(6)]))


# Each program, its ranks, the reason in question, and whether it has that reason.
JOBS = {
    "one collection an epoch": (collect_in_each_epoch, 1, "explicit_collect", False),
    "a collection in each step": (collect_in_each_step, 1, "explicit_collect", True),
    "automatic collections": (automatic_collections, 1, "explicit_collect", False),
    "one compile": (compile_at_the_start, 1, "recompile", False),
    "no_sync": (accumulate, 2, "accumulation_sync", False),
    "two optimizers without no_sync": (accumulate_for_two_optimizers, 2, "accumulation_sync", True),
    "GAN": (gan, 2, "accumulation_sync", False),
    "saved in the background": (save_in_the_background, 1, "checkpoint", False),
    "retain_graph": (retain_graph, 1, "growing_graph", False),
    "persistent workers": (keep_workers, 1, "worker_restart", False),
    "restarted workers": (lambda: keep_workers(False), 1, "worker_restart", True),
    "DETAIL": (check_calls, 2, "debug_mode", True),
}


def summarized(folder):
    logs = read_run(folder)
    return plain(summary_of(logs, analyse(logs.job)))


def summary_of_job(folder, name):
    program, size, *_ = JOBS[name]

    def run():
        import rankwise.comm

        rankwise.comm.configure(log_dir=folder)
        dist.set_debug_level_from_env()  # this process is a fork of one that had imported torch
        dist.init_process_group("gloo")
        program()
        dist.destroy_process_group()

    ranks = Ranks(size, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL" if name == "DETAIL" else "OFF"})
    try:
        ranks.run(run, timeout=150)
    finally:
        ranks.close()
    return summarized(folder)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with ThreadPoolExecutor(6) as pool:
        return {name: pool.submit(summary_of_job, tmp_path_factory.mktemp("logs"), name) for name in JOBS}


@pytest.fixture
def summaries(finished, is_rerun, tmp_path):
    return lambda name: summary_of_job(tmp_path, name) if is_rerun else finished[name].result()


@pytest.mark.live_verdict
@pytest.mark.parametrize("name", JOBS)
def test_a_reason_is_given_only_where_it_holds(summaries, name):
    summary, (*_, reason, holds) = summaries(name), JOBS[name]
    assert summary["steps"]["count"] >= 16
    assert (reason in [own["reason"] for own in summary["findings"]]) == holds, summary["findings"]


@pytest.mark.live_verdict
def test_the_debugging_variable_is_named_and_its_cost_is_a_bound(summaries):
    [finding] = [own for own in summaries("DETAIL")["findings"] if own["reason"] == "debug_mode"]
    assert "up to" in finding["message"]
    assert finding["advice"] == "Unset TORCH_DISTRIBUTED_DEBUG."


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("facts", "has_spare"), [({}, True), ({"core_mask": "3"}, False), ({"core_quota": 2.0}, False)]
)
@pytest.mark.parametrize("threads", [1, 8])
def test_more_workers_are_advised_only_where_a_core_is_spare(tmp_path, workers, facts, has_spare, threads):
    """By default torch starts a thread for each core, and those idle while it waits for the loader."""
    plan = synthetic.Plan(data=2, delays=dict.fromkeys((0, 1), lambda _: 100), delays_in="input")
    facts = {"core_mask": "ffff", "threads": threads if has_spare else 1, "workers": workers} | facts
    logs = synthetic.simulate(plan)
    for log in logs:
        log.profile.facts.update(facts)
        log.profile.history["loading"] = log.profile.history["input"] * (not workers)
    [finding] = summarized(synthetic.write_run(tmp_path, logs))["findings"]
    assert finding["reason"] == (None if workers else "no_workers")
    assert ("num_workers" in finding["advice"]) == has_spare
