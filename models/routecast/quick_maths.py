"""Two functions, written so that a CPU works them out several times quicker than in PyTorch's own way."""

import math

from torch import Tensor

from utils.devices import prefers_few_calls

LOG2_E = math.log2(math.e)
LEAST_LOGIT = -30.0
_LEAST_BITS = LEAST_LOGIT * LOG2_E


def soft_weight(bits: Tensor) -> Tensor:
    """In place, `exp` of logits up to 0 that were multiplied by LOG2_E. The clamp spares it slow denormals."""
    return bits.clamp_min_(_LEAST_BITS).exp2_()


def asinh(x: Tensor) -> Tensor:
    """The formula has no slope at zero, where `sign` is 0, so a gradient takes PyTorch's function."""
    if x.requires_grad or prefers_few_calls(x):
        return x.asinh()
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()
