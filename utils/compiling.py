"""Options of `torch.compile` that make a small model's step quicker on a CPU."""

from typing import Any

import torch

_CPU_OPTIONS = {
    "fallback_random": True,  # the compiler's own generator is slow on a CPU
    "unroll_reductions_threshold": 13,  # and so are its loops over an axis of a dozen,
    "cpp.enable_loop_tail_vec": False,  # its half-filled vectors at the end of a short axis,
    "realize_opcount_threshold": 12,  # and long formulas that it works out anew for each use
}


def tuned_for(device: torch.device, arguments: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments of `torch.compile`. Those that already say how to compile stay as they are."""
    if device.type != "cpu" or arguments.keys() & {"backend", "mode", "options"}:
        return arguments
    return arguments | {"options": _CPU_OPTIONS}
