"""torch's collation, except that a field which it refuses troubles only the metrics that read that field."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

from torch.utils.data import default_collate

from rankwise.analyzer._map.hugging_face import LazyBatch

_UNEQUAL = "Samples of unequal length need a collate_fn, such as `list`."


class UncollatedField:
    """Stands in a batch for a field that torch cannot collate. Any use of it raises."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("This field of the batch could not be collated.")

    __bool__ = __eq__ = __ne__ = _refuse  # every other operation fails by itself


def collate(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except Exception:
        if (batch := _by_field(samples)) is None:
            raise
        return batch


def collate_field(entries: list[Any]) -> Any:
    """A field with nulls or text in it stays a list, wherever in the batch those come."""
    try:
        return collate(entries)
    except Exception as error:
        stays = any(entry is None or isinstance(entry, str) for entry in entries)
        return entries if stays else UncollatedField(error)


def _by_field(samples: list[Any]) -> Any:
    """The container that torch would return, or None unless the samples are containers of one kind."""
    first = samples[0]
    if all(isinstance(sample, Mapping) for sample in samples):
        batch = copy.copy(first) if isinstance(first, MutableMapping) else {}
        batch.update({key: collate_field([sample.get(key) for sample in samples]) for key in first})
        return batch
    if all(isinstance(sample, list | tuple) and len(sample) == len(first) for sample in samples):
        fields = [collate_field(list(entries)) for entries in zip(*samples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    return None


def advice(error: BaseException) -> str:
    """What to do about an error of torch's collation, as a line to append. Empty if we cannot tell."""
    return f"\n{_UNEQUAL}" if "equal size" in str(error) else ""


def odd_fields(value: Any, span: range, path: str = "batch") -> Iterator[str]:
    """A sentence for each field that has a null or was not collated. They may explain a metric's error."""
    if isinstance(value, UncollatedField):
        remedy = advice(value.error) or "\nA metric that reads it needs a collate_fn."
        yield f"{path} could not be collated: {value.error}{remedy}"
    elif isinstance(value, Mapping):
        for key, field in (value.fields_read() if isinstance(value, LazyBatch) else value).items():
            yield from odd_fields(field, span, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        nulls = [at for at, entry in enumerate(value) if entry is None]
        if nulls and len(value) == len(span):
            yield f"{path} is a list in this batch, and holds None for sample {span[nulls[0]]}."
        else:
            for at, field in enumerate(value):
                yield from odd_fields(field, span, f"{path}[{at}]")
