"""The data analyzer's time and memory, beside DeepSpeed's and `datasets.map`'s, and its samplers' speed.

It needs Linux. `peer` needs deepspeed, and `hugging-face` needs datasets.

python benchmarks/analyzer.py [peer] [hugging-face] [workers] [scale] [samplers]
"""

import argparse
import contextlib
import ctypes
import functools
import hashlib
import itertools
import logging
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

import rankwise.comm as dist
from rankwise._common.addresses import free_port
from rankwise.analyzer import (
    CurriculumSampler,
    DataAnalyzer,
    DistributedDataAnalyzer,
    IndexedDataset,
    LengthBucketSampler,
    load_metric,
)

WIDTH, VOCABULARY, BATCH = 64, 32_000, 1024
PER_SAMPLE, TOTAL = "single_value_per_sample", "accumulate_value_over_samples"


def make_rows(count):
    generator = np.random.default_rng(0)
    rows = generator.integers(1, VOCABULARY, (count, WIDTH), dtype=np.int16)
    rows *= np.arange(WIDTH) < generator.integers(1, WIDTH + 1, (count, 1))
    return torch.from_numpy(rows)


def length(batch):
    return (batch != 0).sum(1)


def histogram(batch):
    return torch.bincount(batch.flatten(), minlength=VOCABULARY)


def loss(batch):
    """A float that is different for almost every sample: the hardest case for the reduce."""
    generator = np.random.default_rng(batch[0].tolist())
    return generator.random(len(batch))


def costly(batch):
    """Pure Python for each sample, as a parser would be."""
    return torch.tensor([sum(a < b for a in row for b in row) for row in batch.tolist()])


USUAL = {"length": (length, PER_SAMPLE), "histogram": (histogram, TOTAL)}


class Clocked:
    """A metric that notes when it last returned, which is where the map ends."""

    def __init__(self, function):
        self.function, self.returned = function, 0.0

    def __call__(self, batch):
        result = self.function(batch)
        self.returned = time.monotonic()
        return result


def kilobytes(field):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0])


def footprint():
    """The proportional set size of the benchmark's processes, in which a shared page counts once."""
    top, total = psutil.Process().parent(), 0
    for process in (top, *top.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def growth(work, sample):
    """How far this process's peak memory rises, and how far that of all processes is seen to."""
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    dist.barrier()
    seen, done = [footprint()], threading.Event()

    def watch():
        while sample and not done.wait(0.02):
            seen.append(footprint())

    threading.Thread(target=watch).start()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS")
    work()
    done.set()
    return (kilobytes("VmHWM") - before) * 1024, max(seen) - seen[0]


class Case:
    """One analyzer on one input. Each run forks new ranks, which inherit the rows."""

    current = None

    def __init__(self, analyzer, rows, metrics=USUAL, *, ranks=2, threads=1, apart=False):
        self.analyzer, self.rows, self.metrics = analyzer, rows, metrics
        self.ranks, self.threads, self.apart = ranks, threads, apart

    def run(self, for_memory):
        """What each rank measured, and a digest of the `.bin` files."""
        Case.current = self
        port = free_port("127.0.0.1")
        context = multiprocessing.get_context("fork")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(self.ranks, context) as pool:
            tasks = [pool.submit(Case.rank, rank, port, folder, for_memory) for rank in range(self.ranks)]
            measured = list(zip(*(task.result() for task in tasks), strict=True))
            files = [path for path in sorted(Path(folder).glob("*/*.bin")) if "_thread" not in path.name]
            return measured, hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()

    def seconds(self):
        (starts, mapped, ends), digest = self.run(for_memory=False)
        return {"all": max(ends) - min(starts), "reduce": max(ends) - max(mapped)}, digest

    def bytes_per_sample(self):
        (peaks, sampled), _ = self.run(for_memory=True)
        return max(sum(peaks), *sampled) / len(self.rows)

    @staticmethod
    def rank(rank, port, folder, for_memory):
        case = Case.current
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": case.ranks, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        dist.init_distributed("gloo", verbose=False)
        case.analyze(case.rows[:2000], rank, f"{folder}/.warm-up/run")  # pages the code in
        if for_memory:
            return growth(lambda: case.analyze(case.rows, rank, folder), sample=rank == 0)
        return case.analyze(case.rows, rank, folder)

    def analyze(self, rows, rank, folder):
        functions = [Clocked(function) for function, _ in self.metrics.values()]
        options = {"metric_dtypes": [torch.int64] * len(functions)} if self.apart else {}
        analyzer = self.analyzer(
            rows,
            num_workers=self.ranks,
            worker_id=rank,
            num_threads=self.threads,
            batch_size=BATCH,
            metric_names=list(self.metrics),
            metric_functions=functions,
            metric_types=[kind for _, kind in self.metrics.values()],
            save_path=folder,
            **options,
        )
        dist.barrier()
        start = time.monotonic()
        if not self.apart:
            analyzer.run_map_reduce()
            return start, functions[-1].returned, time.monotonic()
        analyzer.run_map()
        dist.barrier()
        mapped = time.monotonic()
        if rank == 0:
            analyzer.run_reduce()
        return start, mapped, time.monotonic()


def measure(cases, repeats):
    """The cases take turns. Gives each one's medians, once their `.bin` files have proved equal."""
    rounds = [[case.seconds() for case in cases] for _ in range(repeats)]
    if len({digest for runs in rounds for _, digest in runs}) > 1:
        raise SystemExit("The analyzers wrote different files.")
    return [
        {key: statistics.median(figures[key] for figures, _ in runs) for key in runs[0][0]}
        for runs in zip(*rounds, strict=True)
    ]


def peer(repeats):
    from deepspeed.runtime.data_pipeline.data_sampling.data_analyzer import DataAnalyzer as Theirs

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)  # or it logs a line for every batch
    rows = make_rows(400_000)
    cases = {
        "DeepSpeed: run_map, run_reduce": Case(Theirs, rows, apart=True),
        "DataAnalyzer: run_map, run_reduce": Case(DataAnalyzer, rows, apart=True),
        "DataAnalyzer: run_map_reduce": Case(DataAnalyzer, rows),
        "DistributedDataAnalyzer": Case(DistributedDataAnalyzer, rows),
    }
    results = measure(cases.values(), repeats)
    print(
        f"\n{'400,000 samples, 2 ranks':34}{'all, s':>8}{'ratio':>7}"
        f"{'reduce, s':>11}{'ratio':>7}{'B/sample':>10}"
    )
    for (name, case), own in zip(cases.items(), results, strict=True):
        print(
            f"{name:34}{own['all']:8.3f}{results[0]['all'] / own['all']:7.1f}"
            f"{own['reduce']:11.3f}{results[0]['reduce'] / own['reduce']:7.1f}{case.bytes_per_sample():10.0f}"
        )


def tokenized(folder, count, mean_length):
    """A dataset as a tokenizer leaves it, loaded from disk: text, and two ragged columns."""
    import datasets
    import pyarrow

    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 2 * mean_length, count)
    edges = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    ids = generator.integers(1, VOCABULARY, edges[-1], np.int32)
    columns = {
        "text": ["word " * length for length in lengths.tolist()],
        "input_ids": pyarrow.ListArray.from_arrays(edges, ids),
        "attention_mask": pyarrow.ListArray.from_arrays(edges, np.ones(len(ids), np.int8)),
    }
    datasets.Dataset(pyarrow.table(columns)).save_to_disk(folder)
    return datasets.load_from_disk(folder)


def row_lengths(name, batch):
    return [len(row) for row in batch[name]]


def against_map(dataset, form, column, folder):
    """One run of each: the seconds of `map`, of `sort` after it, and of the analyzer, which does both."""
    metric = functools.partial(row_lengths, column)
    clock = [time.monotonic()]
    mapped = dataset.map(
        lambda batch: {"n": metric(batch)},
        batched=True,
        batch_size=BATCH,
        load_from_cache_file=False,
        cache_file_name=f"{folder}/mapped.arrow",
    )
    clock.append(time.monotonic())
    ordered = mapped.sort("n", load_from_cache_file=False, indices_cache_file_name=f"{folder}/sorted.arrow")
    clock.append(time.monotonic())
    options = {"metric_names": ["n"], "metric_functions": [metric], "metric_types": [PER_SAMPLE]}
    DataAnalyzer(dataset.with_format(form), batch_size=BATCH, save_path=folder, **options).run_map_reduce()
    clock.append(time.monotonic())

    order = np.concatenate(IndexedDataset(f"{folder}/n/n_index_to_sample")[:])
    if not np.array_equal(load_metric(folder, "n"), mapped.data["n"]) or not np.array_equal(
        order, ordered._indices["indices"]
    ):
        raise SystemExit("The analyzer and datasets disagree.")
    return np.diff(clock)


def hugging_face(repeats):
    import datasets

    datasets.disable_progress_bars()
    print(f"\n{'1 process':58}{'map, s':>8}{'sort, s':>9}{'ours, s':>9}{'map / ours':>12}")
    for count, mean_length in (200_000, 32), (40_000, 512):
        with tempfile.TemporaryDirectory() as folder:
            loaded = tokenized(f"{folder}/data", count, mean_length)
            for name, dataset, form, column in (
                ("as loaded", loaded, None, "input_ids"),
                ("torch format", loaded, "torch", "input_ids"),
                ("numpy format", loaded, "numpy", "input_ids"),
                ("shuffled", loaded.shuffle(seed=0), None, "input_ids"),
                ("as loaded, length of the text", loaded, None, "text"),
            ):
                runs = [against_map(dataset, form, column, folder) for _ in range(repeats)]
                mapping, sorting, ours = np.median(runs, axis=0)
                case = f"{count:,} rows of {mean_length} tokens, {name}"
                print(f"{case:58}{mapping:8.2f}{sorting:9.2f}{ours:9.2f}{mapping / ours:12.1f}")


def samplers(repeats, count=100_000_000):
    """The time until the first batch, and for each batch after it, on one rank of 64."""
    shard = {"rank": 5, "num_replicas": 64}
    schedule = {
        "min_difficulty": 8,
        "max_difficulty": 8192,
        "schedule_config": {"total_curriculum_step": 50_000},
    }
    cases = {
        "LengthBucketSampler, 16 samples": functools.partial(LengthBucketSampler, batch_size=16),
        "LengthBucketSampler, 65,536 tokens": functools.partial(LengthBucketSampler, max_tokens=65_536),
        "CurriculumSampler, 16 samples": functools.partial(
            CurriculumSampler, batch_size=16, difficulty_type="value", **schedule
        ),
    }

    def run(make, folder, resumed):
        start = time.monotonic()
        sampler = make(folder, "n", **shard)
        sampler.load_state_dict(sampler.state_dict(batches=len(sampler) * 3 // 4 if resumed else 0))
        batches = iter(sampler)
        next(batches)
        started = time.monotonic()
        drawn = sum(1 for _ in itertools.islice(batches, 1000))
        return started - start, (time.monotonic() - started) / drawn

    with tempfile.TemporaryDirectory() as folder:
        lengths = np.random.default_rng(0).integers(1, 8193, count, np.int16)
        options = {"metric_names": ["n"], "metric_functions": [np.asarray], "metric_types": [PER_SAMPLE]}
        DataAnalyzer(lengths, batch_size=1 << 16, save_path=folder, **options).run_map_reduce()
        print(f"\n{f'{count:,} samples':36}{'start, s':>10}{'resume, s':>11}{'batch, ms':>11}{'MB':>6}")
        for name, make in cases.items():
            (start, batch), (resume, _) = (
                np.median([run(make, folder, resumed) for _ in range(repeats)], axis=0) for resumed in (0, 1)
            )
            tracemalloc.start()
            run(make, folder, resumed=True)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"{name:36}{start:10.3f}{resume:11.3f}{batch * 1e3:11.2f}{peak / 1e6:6.1f}")


def workers(repeats):
    rows, metrics = make_rows(30_000), {"costly": (costly, PER_SAMPLE)}
    cases = [Case(DistributedDataAnalyzer, rows, metrics, ranks=1, threads=threads) for threads in (1, 2)]
    one, two = (figures["all"] for figures in measure(cases, repeats))
    print(f"\nA costly metric, 1 rank: {one:.2f} s with 1 worker, {two:.2f} s with 2, ratio {one / two:.2f}")


def scale(repeats):
    rows = make_rows(10_000_000)
    print(f"\n{'2 ranks':24}{'samples':>12}{'all, s':>8}{'reduce, s':>11}{'ns/sample':>11}{'B/sample':>10}")
    for name, metrics in (
        ("length and histogram", USUAL),
        ("distinct float64", {"loss": (loss, PER_SAMPLE)}),
    ):
        for count in (1_000_000, 3_000_000, 10_000_000):
            case = Case(DistributedDataAnalyzer, rows[:count], metrics)
            [own] = measure([case], repeats)
            print(
                f"{name:24}{count:12,}{own['all']:8.2f}{own['reduce']:11.2f}"
                f"{own['all'] / count * 1e9:11.0f}{case.bytes_per_sample():10.0f}"
            )


def main():
    parts = {
        "peer": peer,
        "hugging-face": hugging_face,
        "workers": workers,
        "scale": scale,
        "samplers": samplers,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="which to run (default: all)")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    os.environ["DS_ACCELERATOR"] = "cpu"
    torch.set_num_threads(1)
    for name in arguments.parts or parts:
        parts[name](arguments.repeats)


if __name__ == "__main__":
    main()
