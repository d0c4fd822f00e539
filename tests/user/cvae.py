"""A conditional variational autoencoder with an annealed KL term, and a network that only restores hidden steps."""

import torch
from matplotlib.figure import Figure
from torch import nn

from models.base import MeanLoss, local_truth
from models.routecast.encoder import RoutecastEncoder

LATENT = 4


class Cvae(RoutecastEncoder):
    reads_future = True

    def __init__(self, cfg, device):
        super().__init__(cfg, device)
        width = self.settings.d_embed
        self.posterior = nn.Linear(width + 2 * self.pred_len, 2 * LATENT)
        self.decoder = nn.Linear(width + LATENT, 2 * self.pred_len)

    def forward(self, inputs, labelled=None):
        out, context = inputs.placing(), self.encode(inputs)[0][:, 0]
        latent = torch.randn(len(context), self.num_modes, LATENT, device=self.device)
        if labelled is not None:
            truth, valid = local_truth(out, labelled)
            mean, log_std = self.posterior(torch.cat([context, (truth * valid[..., None]).flatten(1) / 30], 1)).chunk(
                2, 1
            )
            out["kl"] = ((mean**2 + (2 * log_std).exp() - 1) / 2 - log_std).sum(1)
            latent = mean[:, None] + log_std.exp()[:, None] * latent[:, :1]
        xy = self.decoder(torch.cat([context[:, None].expand(-1, latent.shape[1], -1), latent], 2))
        return out | {"xy": xy.unflatten(2, (-1, 2)), "prob": torch.full_like(xy[..., 0], 1 / xy.shape[1])}

    def figures(self, labelled):
        figure = Figure()
        figure.add_subplot().hist(self(self.pre_process(labelled), labelled)["kl"].cpu())
        return {"kl": figure}


class CvaeLoss(MeanLoss):
    only_logged = ("kl", "beta")

    def terms(self, out, data):
        truth, valid = local_truth(out, data)
        error = ((out["xy"][:, 0] - truth).abs().sum(2) * valid).sum()
        kl, count = out["kl"].sum(), torch.ones_like(out["kl"]).sum()
        beta = self.run_progress.fraction
        return {
            "recon": (error, valid.sum()),
            "annealed": (beta * kl, count),
            "kl": (kl, count),
            "beta": (beta * count, count),
        }


class NoForecasts(Cvae):
    forecasts = False

    def post_process(self, out):
        raise AssertionError("it was asked for a forecast")
