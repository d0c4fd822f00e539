from unittest.mock import patch

import torch

from models.flow import Flow


class SteadyFlow(Flow):
    """It draws nothing, so that its gradients can be compared."""

    def noise(self, targets, samples):
        return torch.arange(samples * self.pred_len * 2.0).cos().view(1, samples, -1, 2).expand(targets, -1, -1, -1)

    def forward(self, inputs, labelled=None):
        with patch("torch.rand_like", lambda like: torch.full_like(like, 0.3)):
            return super().forward(inputs, labelled)
