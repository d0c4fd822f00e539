"""Getting the next batches ready while the device works on this one."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from utils.tensors import map_tensors, to_device


class CudaFetcher:
    """Keeps up to `queue_size` batches ready on the device, from a thread, and on CUDA from a stream of its own.

    Both sides wait on a condition, so nothing polls; `close()` wakes the thread at once, well within `sleep`.
    """

    def __init__(
        self, data_source: Iterable[Any], device: torch.device | str, queue_size: int = 4, sleep: float = 0.1
    ) -> None:
        if queue_size < 1:
            raise ValueError(f"queue_size is {queue_size}; it must be at least 1")
        self.device, self.queue_size, self.sleep = torch.device(device), queue_size, sleep
        self._source: Any = data_source if hasattr(data_source, "__next__") else iter(data_source)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._ready: deque[tuple[Any, Any]] = deque()
        self._change = threading.Condition()
        self._end: BaseException | None = None
        self._thread = threading.Thread(target=self._produce, name="CudaFetcher", daemon=True)

    def run(self) -> None:
        if self._thread.ident is None and self._end is None:
            self._thread.start()

    def close(self) -> None:
        """Stop the thread. This returns at once, or after the batch that it is reading."""
        with self._change:
            self._end = StopIteration()
            self._ready.clear()
            self._change.notify_all()
        if self._thread.is_alive():
            self._thread.join()
        self._source = None

    def __next__(self) -> Any:
        self.run()
        with self._change:
            self._change.wait_for(lambda: self._ready or self._end is not None)
            if not self._ready:
                end, self._end = self._end, StopIteration()
                assert end is not None
                raise end
            batch, copied = self._ready.popleft()
            self._change.notify_all()
        if copied is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(copied)
            map_tensors(lambda tensor: tensor.record_stream(stream), batch)
        return batch

    next = __next__

    def __iter__(self) -> "CudaFetcher":
        return self

    def __enter__(self) -> "CudaFetcher":
        self.run()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _produce(self) -> None:
        try:
            while self._wait_for_room():
                item = self._copy(next(self._source))
                with self._change:
                    if self._end is None:
                        self._ready.append(item)
                    self._change.notify_all()
        except BaseException as end:  # StopIteration too: the consumer raises it after the last batch
            with self._change:
                self._end = self._end or end
                self._change.notify_all()

    def _wait_for_room(self) -> bool:
        with self._change:
            self._change.wait_for(lambda: len(self._ready) < self.queue_size or self._end is not None)
            return self._end is None

    def _copy(self, batch: Any) -> tuple[Any, Any]:
        if self._stream is None:
            return to_device(batch, self.device), None

        def send(tensor: Tensor) -> Tensor:
            return (tensor if tensor.is_cuda else tensor.pin_memory()).to(self.device, non_blocking=True)

        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return map_tensors(send, batch), self._stream.record_event()
