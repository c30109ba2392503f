"""Score real text by length and by word rarity, then draw batches from easy to hard.

pip install transformers
python examples/curriculum.py [--text FILE] [--order-by rarity|length]
rankwise run --num_gpus 2 examples/curriculum.py        # the same files, from two ranks
"""

import argparse
import functools
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoTokenizer

import rankwise.comm as dist
from rankwise.analyzer import DistributedDataAnalyzer, IndexedDataset, load_metric


def read_paragraphs(path):
    """The paragraphs of a file, or else the prose of the language reference that comes with Python."""
    text = path.read_text(encoding="utf-8-sig") if path else "\n\n".join(topics.values())
    paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    return [p for p in paragraphs if p and (path or (p[0].isupper() and p.endswith(".")))]


def tokenize(tokenizer, paragraphs):
    return tokenizer(paragraphs, padding=True, truncation=True, return_tensors="pt")


def length(batch):
    return batch["attention_mask"].sum(1)


def token_counts(vocabulary, batch):
    return torch.bincount(batch["input_ids"][batch["attention_mask"] == 1], minlength=vocabulary)


def rarity(surprise, batch):
    """The mean of -log(frequency) over a sample's tokens."""
    pairs = zip(batch["input_ids"], length(batch), strict=True)
    return torch.stack([surprise[ids[:count]].mean() for ids, count in pairs])  # padding must play no part


def analyze(paragraphs, tokenizer, arguments):
    analyzer = functools.partial(
        DistributedDataAnalyzer,
        paragraphs,
        collate_fn=functools.partial(tokenize, tokenizer),
        batch_size=64,
        num_threads=arguments.workers,
        save_path=arguments.out,
    )
    analyzer(
        metric_names=["length", "counts"],
        metric_functions=[length, functools.partial(token_counts, len(tokenizer))],
        metric_types=["single_value_per_sample", "accumulate_value_over_samples"],
    ).run_map_reduce()

    # Rarity needs the counts of the first pass, which only rank 0 is sure to have on its disk.
    shared = [None]
    if dist.get_rank() == 0:
        shared[0] = IndexedDataset(arguments.out / "counts" / "counts_metric_value")[0]
    dist.broadcast_object_list(shared, src=0)
    counts = torch.from_numpy(shared[0]).double()
    analyzer(
        metric_names=["rarity"],
        metric_functions=[functools.partial(rarity, -torch.log(counts / counts.sum()))],
        metric_types=["single_value_per_sample"],
    ).run_map_reduce()


def easy_to_hard(index_to_sample, steps, batch_size):
    """A batch of sample ids for each step, drawn from the next band of difficulty."""
    generator = np.random.default_rng(0)
    ordered = np.concatenate(IndexedDataset(index_to_sample)[:])
    for band in np.array_split(ordered, min(steps, len(ordered))):
        yield generator.choice(band, min(batch_size, len(band)), replace=False)


def show_batches(paragraphs, arguments):
    lengths, rarities = load_metric(arguments.out, "length"), load_metric(arguments.out, "rarity")
    index = arguments.out / arguments.order_by / f"{arguments.order_by}_index_to_sample"
    print("step  tokens  rarity  one of its samples")
    for step, batch in enumerate(easy_to_hard(index, steps=8, batch_size=16)):
        sample = textwrap.shorten(paragraphs[batch[0]], 76)
        print(f"{step:4}{lengths[batch].mean():8.1f}{rarities[batch].mean():8.2f}  {sample}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="UTF-8 text with blank lines between its samples")
    parser.add_argument("--order-by", choices=["rarity", "length"], default="rarity")
    parser.add_argument("--out", type=Path, default=Path("curriculum-index"), help="where the files go")
    parser.add_argument("--workers", type=int, default=2, help="map processes for each rank")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the launcher adds it
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = read_paragraphs(arguments.text)
    analyze(paragraphs, tokenizer, arguments)
    if dist.get_rank() == 0:
        show_batches(paragraphs, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
