"""Several GPUs from one process."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from data.batch import Batch
from utils.gather import Device, DictGatherDataParallel
from utils.tensors import to_device


class DataParallelWrapper(DictGatherDataParallel):
    """A `DataParallel` with its module's attributes and state dict, which splits each `Batch` by scene."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_load_state_dict_pre_hook(_add_module_prefix)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[Any]) -> Any:
        if not (inputs and isinstance(inputs[0], Batch)):
            return super().scatter(inputs, kwargs, device_ids)
        count = min(len(device_ids), len(inputs[0]))
        parts = zip(
            *(value.split(count) if isinstance(value, Batch) else [value] * count for value in inputs), strict=True
        )
        return tuple(map(to_device, parts, device_ids)), tuple(
            to_device(kwargs or {}, one) for one in device_ids[:count]
        )


def _add_module_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    """Rename the keys for a parent module, which loads its children without their `load_state_dict`."""
    own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({f"{prefix}module.{key}": value for key, value in own.items()})


def get_cuda_device_ids() -> list[int]:
    return list(range(torch.cuda.device_count()))


def wrap_module_multi_gpu(m: nn.Module, device_ids: Sequence[int]) -> nn.Module:
    if not device_ids or isinstance(m, nn.DataParallel):
        return m
    return DataParallelWrapper(m.to(device_ids[0]) if torch.cuda.is_available() else m, list(device_ids))


def unwrap_module_multi_gpu(m: nn.Module, device: Device) -> nn.Module:
    return (m.module if isinstance(m, nn.DataParallel) else m).to(device)


# A pipeline is a module that takes the raw batch, so the split comes before `pre_process`.
wrap_pipeline_multi_gpu = wrap_module_multi_gpu
unwrap_pipeline_multi_gpu = unwrap_module_multi_gpu


def wrap_attack_multi_gpu(attack: Any, device_ids: Sequence[int]) -> Any:
    if device_ids and not hasattr(attack, "_wrapped_devices"):
        attack.pipeline = wrap_pipeline_multi_gpu(attack.pipeline, device_ids)
        attack.perturbation = wrap_module_multi_gpu(attack.perturbation, device_ids)
        attack.batch_size *= len(device_ids)
        attack._wrapped_devices = len(device_ids)
    return attack


def unwrap_attack_multi_gpu(attack: Any, device: Device) -> Any:
    attack.pipeline = unwrap_pipeline_multi_gpu(attack.pipeline, device)
    attack.perturbation = unwrap_module_multi_gpu(attack.perturbation, device)
    attack.batch_size //= vars(attack).pop("_wrapped_devices", 1)
    return attack
