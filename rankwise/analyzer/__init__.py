"""Score every sample of a dataset in one parallel pass, and index the samples by score."""

from rankwise.analyzer._analyzers import DataAnalyzer, DistributedDataAnalyzer
from rankwise.analyzer._indexed import IndexedDataset, MMapIndexedDataset, load_metric

__all__ = ["DataAnalyzer", "DistributedDataAnalyzer", "IndexedDataset", "MMapIndexedDataset", "load_metric"]
