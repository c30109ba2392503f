"""Train on samples of uneven length, first in random batches and then with LengthBucketSampler.

RANKWISE_LOG_DIR=before rankwise run --num_gpus 2 examples/length_buckets.py
rankwise report before          # finds the imbalance
RANKWISE_LOG_DIR=after rankwise run --num_gpus 2 examples/length_buckets.py --buckets
rankwise compare before after   # the finding is gone, and the same samples take less time
"""

import argparse
import functools

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import rankwise.comm as dist
from rankwise.accelerator import get_accelerator
from rankwise.analyzer import DistributedDataAnalyzer, LengthBucketSampler

VOCABULARY, BATCH_SIZE = 256, 4  # token 0 is padding


def make_documents(count):
    """Most are short and a few are long, as in real text."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.empty(count).log_normal_(5.0, 1.2, generator=generator).clamp(8, 2048).long()
    return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths.tolist()]


def lengths(documents):
    return [len(document) for document in documents]


def length_buckets(documents, folder):
    DistributedDataAnalyzer(
        documents,
        collate_fn=list,
        batch_size=1024,
        metric_names=["length"],
        metric_functions=[lengths],
        metric_types=["single_value_per_sample"],
        save_path=folder,
    ).run_map_reduce()
    return LengthBucketSampler(folder, "length", BATCH_SIZE)


def train(loader, width):
    device = get_accelerator().current_device_name()
    layers = nn.Embedding(VOCABULARY, width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, VOCABULARY)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    real = padded = 0
    for batch in loader:
        real, padded = real + int(batch.count_nonzero()), padded + batch.numel()
        tokens = batch.to(device)
        logits = model(tokens[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"Rank {dist.get_rank()}: {len(loader)} steps, {real:,} tokens, {padded - real:,} of padding.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--buckets", action="store_true", help="batch by length")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, help="of the model (default: 256 on a CPU, otherwise 4096)")
    parser.add_argument("--out", default="length-index", help="a folder that every rank can read")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the launcher adds it
    arguments = parser.parse_args()

    dist.init_distributed()
    documents = make_documents(arguments.steps * BATCH_SIZE * dist.get_world_size())
    if arguments.buckets:
        sampler = length_buckets(documents, arguments.out)
    else:
        sampler = BatchSampler(DistributedSampler(documents), BATCH_SIZE, drop_last=False)
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    width = arguments.width or (256 if get_accelerator().device_name() == "cpu" else 4096)
    train(DataLoader(documents, batch_sampler=sampler, collate_fn=pad), width)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
