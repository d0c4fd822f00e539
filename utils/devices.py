"""Choosing the device, and setting it up: its kernels, the form of a step that suits it, and compiler options."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from utils.errors import UserError

_acts_as_a_gpu = False


def choose_device(name: str | None) -> torch.device:
    """Return the device that --device names. By default, that is this rank's GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"--device {name}: give cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) + (device.index or 0)
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= usable:
        raise UserError(f"GPU {index} is asked for, but PyTorch sees {usable}. {_build()} Or use --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def describe_device(device: torch.device, asked: str | None, use_cuda: bool) -> str:
    """Return the line that names the device, with a warning if a GPU was expected. `asked` is --device."""
    if device.type == "cuda":
        return f"device: {device}"
    has_idle_gpu = torch.cuda.device_count() > 0  # the driver lists even those that this build cannot use
    if asked is None and (use_cuda or has_idle_gpu):
        return f"device: cpu\nwarning: PyTorch can use no GPU here, so this runs on the CPU. {_build()}"
    return "device: cpu"


def _build() -> str:
    made_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
    return f"PyTorch {torch.__version__} is built for {made_for}; the README says how to choose a build."


def counts_as_a_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or _acts_as_a_gpu


def prefers_few_calls(tensor: torch.Tensor) -> bool:
    """Whether a step should take its form with fewer operator calls, even at the cost of more arithmetic.

    A GPU spends its time waiting for calls. A CPU, or a compiled graph, spends it on the arithmetic.
    """
    return counts_as_a_gpu(tensor) and not torch.compiler.is_compiling()


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Make a CPU take the forms that a GPU prefers, so that they can be counted and tested without one."""
    global _acts_as_a_gpu
    before, _acts_as_a_gpu = _acts_as_a_gpu, True
    try:
        yield
    finally:
        _acts_as_a_gpu = before


@contextmanager
def chosen_kernels() -> Iterator[None]:
    """Switch off two of a GPU's defaults: TF32, and cuDNN's attention.

    TF32's 10 bits lose centimetres at 100 m. cuDNN plans attention anew for each shape, at up to a second each, and
    nearly every batch has a new shape. PyTorch's own flash and memory-efficient kernels need no plan.
    """
    with ExitStack() as restore:
        restore.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        newer = _newer_switches()
        for switch in newer:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # PyTorch refuses to read an older switch once a program has used the newer ones.
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            torch.backends.cudnn.allow_tf32 = False
        for switch in newer:
            switch.fp32_precision = "ieee"
        yield


def _newer_switches() -> list[Any]:
    """Return the TF32 switches that PyTorch has had since version 2.9, one for each kind of operation."""
    backends: Any = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return []
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]


@contextmanager
def deterministic(model: str) -> Iterator[None]:
    """Allow only kernels that give the same bits in every run. A model that needs any other is refused."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which cuBLAS reads at its first product
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operator, is_refusal, _ = str(error).partition(" does not have a deterministic implementation")
        if not is_refusal:
            raise
        raise UserError(
            f"{model} cannot be trained with --deterministic: PyTorch has no deterministic form of {operator}. "
            "Replace that operation, or start a run without the flag."
        ) from error
    finally:
        torch.use_deterministic_algorithms(before)


_CPU_OPTIONS = {
    "fallback_random": True,  # the compiler's own generator is slow on a CPU
    "unroll_reductions_threshold": 13,  # and so are its loops over an axis of a dozen,
    "cpp.enable_loop_tail_vec": False,  # its half-filled vectors at the end of a short axis,
    "realize_opcount_threshold": 12,  # and long formulas that it works out anew for each use
}


def tuned_for(device: torch.device, arguments: dict[str, Any]) -> dict[str, Any]:
    """Add the options that suit a CPU to `torch.compile`'s arguments, unless those already say how to compile."""
    if device.type != "cpu" or arguments.keys() & {"backend", "mode", "options"}:
        return arguments
    return arguments | {"options": _CPU_OPTIONS}
