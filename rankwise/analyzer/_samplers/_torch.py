"""How far a `DataLoader` reads ahead of the training loop, which only torch's private names tell."""

import sys
from types import FrameType

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter


def read_ahead() -> int | None:
    """How many more batches the caller has asked for than it has delivered, or None if that is not known.

    Call it from an iterator's `__next__`. A loader with workers fills its queues, and from then on calls
    `next` once for each batch that it delivers, even after the sampler has run out.
    """
    caller = sys._getframe(2)
    frame: FrameType | None = caller
    while frame is not None:
        loader = frame.f_locals.get("self") if frame.f_code.co_name == "_next_index" else None
        if isinstance(loader, _MultiProcessingDataLoaderIter):
            is_regular = frame is caller and loader._in_order
            return loader._num_workers * (loader._prefetch_factor or 0) if is_regular else None
        frame = frame.f_back
    return 0
