"""Steps are counted without `step()`, and the hooks that do it change nothing."""

import time
import warnings
import weakref

import pytest
import torch
from torch import nn

import rankwise.comm as dist


def steps_of(train, *args):
    dist.configure(enabled=True)
    train(*args)
    return dist.log_summary(return_dict=True, print_log=False)["steps"]["count"]


def train(after_backward):
    model = nn.Linear(2, 2)
    first, second = (torch.optim.SGD([own], lr=0.1) for own in model.parameters())
    for step in range(12):
        model(torch.ones(2)).sum().backward()
        after_backward(step, first, second)


@pytest.mark.parametrize(
    ("after_backward", "count"),
    [
        pytest.param(lambda step, first, _: step % 3 == 2 and first.step(), 4, id="accumulation"),
        pytest.param(lambda _, first, second: (first.step(), second.step()), 12, id="two optimizers"),
        pytest.param(lambda _, first, __: (first.step(), first.step()), 12, id="one step for each group"),
        pytest.param(lambda _, first, __: (first.step(), dist.step()), 12, id="step() after it"),
        pytest.param(lambda _, first, __: (dist.step(), first.step()), 12, id="step() before it"),
        pytest.param(
            lambda step, first, _: (first.step(), step % 4 == 3 and dist.step()), 3, id="step() wins"
        ),
    ],
)
def test_a_step_is_counted_once(ranks, after_backward, count):
    assert ranks(1).run(steps_of, train, after_backward) == [count]


@pytest.mark.parametrize(
    ("turns", "count"),
    [
        pytest.param("cccccg" * 40, 40, id="five critic steps to one of the generator"),
        pytest.param("gcccccccccc" * 12, 12, id="the generator first"),
        pytest.param("cg" * 9, 9, id="in turn"),
        pytest.param("c" * 20 + "g" * 10, 30, id="one after the other"),
        pytest.param(("c" * 50 + "g") * 3, 150, id="one that seldom steps"),
    ],
)
def test_of_several_optimizers_the_cycle_is_the_step(ranks, turns, count):
    def run():
        weight = torch.ones(1, requires_grad=True)
        optimizers = {name: torch.optim.SGD([weight], lr=0.1) for name in "cg"}
        for name in turns:
            weight.sum().backward()
            optimizers[name].step()

    assert ranks(1).run(steps_of, run) == [count]


def test_an_iteration_whose_step_the_scaler_skips_still_counts(ranks):
    def run():
        weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(12):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * (torch.inf if step % 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert weight.item() == pytest.approx(0.6)

    assert ranks(1).run(steps_of, run) == [12]


@pytest.mark.parametrize("compiles", ["the model", "the whole step"])
def test_compiled_training_has_the_same_graphs_and_warnings_and_is_still_split(ranks, compiles):
    def run(enabled):
        graphs = []

        def backend(graph, _inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return graph.forward

        torch.compiler.reset()
        dist.configure(enabled=enabled)
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        optimizer, compiled = (
            torch.optim.SGD(model.parameters(), lr=0.1),
            torch.compile(model, backend=backend),
        )

        @torch.compile(backend=backend)
        def whole_step(batch):
            model(batch).sum().backward()
            optimizer.step()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in torch.utils.data.DataLoader(torch.ones(12, 2)):
                if compiles == "the model":
                    compiled(batch).sum().backward()
                    optimizer.step()
                else:
                    whole_step(batch)
                dist.barrier()
                time.sleep(0.05)
        steps = dist.log_summary(return_dict=True, print_log=False)["steps"]
        return graphs, [str(own.message) for own in caught if "torch.jit" not in str(own.message)], steps

    [(graphs, warned, _)], [(logged_graphs, logged_warned, steps)] = (
        ranks(1).run(run, on) for on in (False, True)
    )
    assert (logged_graphs, set(logged_warned) <= set(warned)) == (graphs, True)
    assert (steps["count"], steps["phases_ms"]["backward"] > 0) == (12, True)


def test_the_sampler_keeps_no_local_alive_after_its_function_returns(ranks):
    def run():
        def use_and_drop():
            tensor = torch.ones(1)
            time.sleep(0)  # lets the sampler in
            return weakref.ref(tensor)

        dist.configure(enabled=True)
        until, kept = time.monotonic() + 1.5, 0
        while time.monotonic() < until:
            kept += use_and_drop()() is not None
        return kept

    # The system may deschedule the sampler for longer than Python's switch interval, but not again and again.
    assert ranks(1).run(run)[0] <= 1
