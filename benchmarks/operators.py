"""What a training step asks of PyTorch. The counts show a loop over scenes, or a wait, without a GPU."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from data.batch import Batch
from loader import Loader
from loader.batches import RankBatch
from train import Step
from utils.devices import as_on_a_gpu
from utils.distributed import Ranks
from utils.tensors import to_device

_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal")
_NO_WORK = ("empty", "new_empty", "_unsafe_view")


class OperatorCount(TorchDispatchMode):
    """`calls` leaves out views and bare allocations, which give the device nothing to do.

    `host_waits` lists the calls whose result, or its size, the host must fetch from the device.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.update_calls = 0  # those of the optimiser, clipping and the moving average
        self.host_waits: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.calls += not (func.is_view or name.startswith(_NO_WORK) or func.namespace == "profiler")
        by_mask = name in ("index", "index_put_") and any(i is not None and i.dtype == torch.bool for i in args[1])
        if by_mask or name in _WAITING:
            self.host_waits.append(name)
        return func(*args, **kwargs or {})


def count_operators(loader: Loader, batch: Batch) -> OperatorCount:
    model, batch = loader.get_model(), to_device(batch, loader.device)
    step = Step(model, loader.get_loss_fn(), loader.get_optimizer(model), Ranks(loader.device), "fp32", 0)
    rank_batch = RankBatch([list(range(len(batch)))], [1.0], 0, 0.0)
    with as_on_a_gpu():
        step(rank_batch, [batch], 0)  # the first step also creates the optimiser's state
        with OperatorCount() as backward:
            step(rank_batch, [batch], 1, update=False)
        with OperatorCount() as count:
            step(rank_batch, [batch], 1)
    count.update_calls = count.calls - backward.calls
    return count
