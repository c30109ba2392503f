"""The hooks that observe a step change nothing that a program can see. Each use runs twice."""

import _thread
import gc
import inspect
import io
import logging
import pickle
import queue
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from gc import collect

import pytest
import torch
import torch.fx.traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, dataloader

from support.ranks import Ranks
from support.slow_jobs import Frozen

MODES = torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)


def ones():
    return torch.ones(3, requires_grad=True)


def compiled(function, *args, fullgraph=True):
    graphs = []
    torch.compiler.reset()
    try:
        backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
        return repr(torch.compile(function, backend=backend, fullgraph=fullgraph)(*args)), graphs
    except torch._dynamo.exc.Unsupported:
        return "unsupported"


def compiling():
    found = []
    for mode in MODES:

        def inside(x, mode=mode):
            with mode():
                y = x.sin()
            return y + x

        found += [compiled(inside, ones()), compiled(mode()(lambda x: x.cos()), ones())]
        with mode():
            found.append(compiled(lambda x: x.tan(), ones()))
    return found


def graph_breaks():
    weight, scaler = ones(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], 0.1)

    def collects(x):
        with torch.no_grad():
            y = x.sin()
            gc.collect(0)
            return y.cos()

    def step(x):
        scaler.scale((x * weight).sum()).backward()
        scaler.step(optimizer)
        torch.save(x + 1, io.BytesIO())
        return weight + 1

    return [compiled(own, ones(), fullgraph=whole) for own in (collects, step) for whole in (True, False)]


def tracing():
    exported = torch.export.export(Frozen(), (ones(),))
    found = [str(exported.graph), *(node.meta.get("stack_trace") for node in exported.graph.nodes)]
    if hasattr(torch.jit, "script"):
        unit = torch.jit.CompilationUnit("def f(x):\n    torch.set_grad_enabled(True)\n    return x\n")
        found += [unit.f.code, torch.jit.script(Frozen()).code]
    return found


def symbolic_backward():
    graph = make_fx(lambda x: torch.autograd.grad(x.sin().sum(), x), tracing_mode="symbolic")(ones())
    return graph.code, [str(guard.expr) for guard in graph.shape_env.guards]


def transforms():
    def loss(x):
        return Frozen()(x).square().sum()

    x = torch.arange(6.0).view(2, 3)
    return repr([torch.func.vmap(torch.func.grad(loss))(x), torch.func.hessian(loss)(x[0])])


def checkpointing():
    found = []
    for is_reentrant in (True, False):
        checkpoint(Frozen(), x := ones(), use_reentrant=is_reentrant).sum().backward()
        found.append(x.grad.tolist())
    return found


def pickling():
    class Cleaner:
        run = gc.collect

    Cleaner().run(0)
    functions = [torch.save, torch.serialization.save, torch.set_grad_enabled, torch.amp.GradScaler.step]
    functions += [torch.inference_mode.__enter__, torch.fx.traceback.format_stack, gc.collect, collect]
    return [
        (pickle.loads(pickle.dumps(own)) is own, own.__name__, str(inspect.signature(own)))
        for own in functions
    ]


def saving_with_no_caller():
    """As after `atexit.register(torch.save, ...)`."""
    written = queue.Queue()

    class File(io.BytesIO):
        def flush(self):
            written.put(True)

    _thread.start_new_thread(torch.save, (1, File()))
    return written.get(timeout=60)


def failures():
    def anomaly():
        with torch.autograd.set_detect_anomaly(True):
            (ones() - 2).sqrt().sum().backward()

    found = []
    for fail in (
        anomaly,
        lambda: torch.ones(()).backward(),
        lambda: torch.save(lambda: 0, io.BytesIO()),
        lambda: torch.optim.SGD([ones()]).load_state_dict({}),
        lambda: torch.set_grad_enabled("yes"),
        lambda: torch.amp.GradScaler("cpu").step(None),
        lambda: list(DataLoader([0], collate_fn=lambda _: 1 / 0)),
    ):
        with pytest.raises(Exception) as caught:  # noqa: PT011
            fail()
        found.append([frame.name for frame in traceback.extract_tb(caught.value.__traceback__)])
    return found


def lifetimes():
    gc.disable()
    try:
        batch = next(iter(DataLoader([torch.ones(3)])))
        loss = (hidden := (batch * ones()).exp()).sum()
        for _ in range(9):
            loss.backward(retain_graph=True)
        with torch.no_grad():
            torch.save(batch, io.BytesIO())
        references = [weakref.ref(own) for own in (batch, loss, hidden)]
        del batch, loss, hidden
        return [own() is None for own in references]
    finally:
        gc.enable()


def loaders():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([torch.ones(2), {"text": "a"}, None, torch.eye(2).to_sparse()])

    class OwnIterator(dataloader._BaseDataLoaderIter):
        def __init__(self):
            self._sampler_iter, self._profile_name, self._dataset_kind, self._num_yielded = 0, "own", 0, 0
            self._num_workers, self._next_data = 2, iter([1, 2]).__next__
            self._index_sampler = [0, 1]

    class OwnLoader(DataLoader):
        _num_workers = 2

    class Once(list):
        def __iter__(self):
            while self:
                yield self.pop()

    found = [
        DataLoader(Stream(), batch_size=None),
        DataLoader([1, 2], collate_fn=lambda _: None),
        DataLoader([1, 2], batch_size=None, num_workers=1, multiprocessing_context="fork"),
        OwnLoader([1, 2]),
        OwnIterator(),
        map(len, DataLoader([1, 2], collate_fn=Once)),
    ]
    return repr([list(own) for own in found])


USES = [compiling, graph_breaks, tracing, symbolic_backward, transforms, checkpointing, pickling]
USES += [saving_with_no_caller, failures, lifetimes, loaders]


def outcomes(folder):
    import rankwise.comm

    rankwise.comm.configure(enabled=bool(folder), log_dir=folder)
    logging.getLogger("rankwise").addFilter(lambda record: warnings.warn(record.getMessage(), stacklevel=1))
    weight, found = ones(), {}
    for use in USES:
        weight.sum().backward()  # some hooks rest until the program trains
        torch.optim.SGD([weight]).step()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = use()
            except Exception:
                result = RuntimeError(traceback.format_exc())
        found[use.__name__] = result, [(str(own.message), own.filename) for own in caught]
    return found, hasattr(torch.save, "__wrapped__")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run(folder):
        ranks = Ranks(1)
        try:
            return ranks.run(outcomes, folder, timeout=200)[0]
        finally:
            ranks.close()

    with ThreadPoolExecutor() as pool:
        (plain, was_hooked), (logged, is_hooked) = pool.map(run, [None, tmp_path_factory.mktemp("logs")])
    assert (was_hooked, is_hooked) == (False, True)
    return plain, logged


@pytest.mark.parametrize("use", [own.__name__ for own in USES])
def test_results_and_warnings_are_the_same(runs, use):
    plain, logged = (run[use] for run in runs)
    assert not isinstance(plain[0], Exception), plain[0]
    assert logged == plain
