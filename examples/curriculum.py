"""Score real text by length and by word rarity, then draw batches from easy to hard.

pip install transformers
python examples/curriculum.py [--text FILE] [--order-by rarity|length]
rankwise run --num_gpus 2 examples/curriculum.py        # the same files, from two ranks
"""

import argparse
import functools
import itertools
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import rankwise.comm as dist
from rankwise.analyzer import CurriculumSampler, DistributedDataAnalyzer, IndexedDataset, load_metric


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

    counts = torch.from_numpy(IndexedDataset(arguments.out / "counts" / "counts_metric_value")[0]).double()
    analyzer(
        metric_names=["rarity"],
        metric_functions=[functools.partial(rarity, -torch.log(counts / counts.sum()))],
        metric_types=["single_value_per_sample"],
    ).run_map_reduce()


def show_batches(paragraphs, arguments):
    """Over 8 steps, the pool grows from the easiest samples to all of them. Each rank draws its own."""
    sampler = CurriculumSampler(
        arguments.out,
        arguments.order_by,
        batch_size=min(16, max(1, len(paragraphs) // (8 * dist.get_world_size()))),
        difficulty_type="percentile",
        min_difficulty=1,
        max_difficulty=100,
        schedule_config={"total_curriculum_step": 8},
    )
    lengths, rarities = load_metric(arguments.out, "length"), load_metric(arguments.out, "rarity")
    lines = [f"Rank {dist.get_rank()}", "step  percentile  tokens  rarity  one of its samples"]
    for step, batch in enumerate(itertools.islice(sampler, 8), 1):
        percentile = sampler.difficulties(step)[arguments.order_by]
        means = f"{lengths[batch].mean():8.1f}{rarities[batch].mean():8.2f}"
        lines.append(f"{step:4}{percentile:12}{means}  {textwrap.shorten(paragraphs[batch[0]], 64)}")
    print("\n".join(lines), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="UTF-8 text with blank lines between its samples")
    parser.add_argument("--order-by", choices=["rarity", "length"], default="rarity")
    parser.add_argument("--out", type=Path, default=Path("curriculum-index"), help="a shared folder")
    parser.add_argument("--workers", type=int, default=2, help="map processes for each rank")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the launcher adds it
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = read_paragraphs(arguments.text)
    analyze(paragraphs, tokenizer, arguments)
    show_batches(paragraphs, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
