"""Score every sample of a dataset in one parallel pass, index the samples by score, and draw batches."""

from rankwise.analyzer._analyzers import DataAnalyzer, DistributedDataAnalyzer
from rankwise.analyzer._indexed import IndexedDataset, MMapIndexedDataset, load_metric
from rankwise.analyzer._samplers.curriculum import CurriculumSampler
from rankwise.analyzer._samplers.length_buckets import LengthBucketSampler

__all__ = [
    "CurriculumSampler",
    "DataAnalyzer",
    "DistributedDataAnalyzer",
    "IndexedDataset",
    "LengthBucketSampler",
    "MMapIndexedDataset",
    "load_metric",
]
