"""A network as one call: a raw batch in, forecasts in the city frame out."""

import itertools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from data.batch import Batch
from evaluation.forecast import Forecast
from utils.errors import UserError
from utils.tensors import to_device, to_ndarray

Rows = dict[str, Any]  # one row a predicted agent, so that parts of a batch merge by concatenation
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision]) if precision in _DTYPES else nullcontext()


class Pipeline(nn.Module):
    def __init__(self, net: Any, device: torch.device | None = None, precision: str = "fp32") -> None:
        """Without a `device`, it works wherever the batch already is."""
        super().__init__()
        self.net, self.device, self.precision = net, device, precision

    def forward(self, batch: Batch) -> Rows:
        """The batch's targets, or those of them that the network offers. The focal agent leads each scene."""
        batch = to_device(batch, self.device) if self.device else batch
        inputs = self.net.pre_process(batch)
        with autocast(batch.origin.device, self.precision):
            out = self.net(inputs)
        post = self.net.post_process(out)
        if "agent_index" not in post:
            scenes = torch.arange(len(batch), device=batch.origin.device)
            index = torch.stack([scenes, 0 * scenes], 1)
            post = {"agent_traj": post["traj_pred"], "agent_prob": post["prob_pred"], "agent_index": index}
        wanted = torch.zeros_like(batch.ego)
        wanted[batch.targets.unbind(1)] = True
        rows = wanted[post["agent_index"].unbind(1)].nonzero()[:, 0]
        index = post["agent_index"][rows]
        prob, pairs = post["agent_prob"][rows].double(), index.tolist()
        return {
            "scene_id": [batch.ids[scene] for scene, _ in pairs],
            "track_id": [batch.track_ids[scene][agent] for scene, agent in pairs],
            "focal": index[:, 1] == 0,
            "xy": post["agent_traj"][rows, ..., :2].double() + batch.origin[index[:, 0], None, None],
            "prob": prob / prob.sum(1, keepdim=True),
            "error_m": post["agent_error"][rows].double() if "agent_error" in post else None,
        }


def split_scenes(rows: Rows) -> list[Forecast]:
    xy, prob, error_m, focal = to_ndarray((rows["xy"], rows["prob"], rows["error_m"], rows["focal"]))
    parts = itertools.starmap(slice, itertools.pairwise([*focal.nonzero()[0], len(focal)]))
    return [
        Forecast(
            rows["scene_id"][p.start], rows["track_id"][p], xy[p], prob[p], None if error_m is None else error_m[p]
        )
        for p in parts
    ]


def require_finite(rows: Rows) -> Rows:
    sound = rows["xy"].isfinite().flatten(1).all(1) & rows["prob"].isfinite().all(1)
    if not sound.all():
        scene = rows["scene_id"][int(sound.byte().argmin())]
        raise UserError(f"the forecast for scene {scene} is not finite. Check the checkpoint, or use --precision fp32.")
    return rows
