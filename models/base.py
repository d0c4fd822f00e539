"""The base classes of networks and losses, and the parts of a loss that several models use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from data.batch import Batch
from data.shared_keys import SharedKeys
from utils.errors import UserError, some
from utils.geometry import length
from utils.settings import Settings
from utils.tensors import to_device

Tensors = dict[str, Tensor]
Terms = dict[str, tuple[Tensor, Tensor]]


class RunProgress(NamedTuple):
    """How far training has come. A resumed run sees the same values, and outside train.py it is over."""

    step: int = 0  # optimiser steps taken so far
    epoch: float = 0.0  # epochs done, with the part of the present one
    fraction: float = 1.0  # of the whole run


class Forecaster(nn.Module):
    """A network that predicts many agents a scene, each in a frame of its own. Its `forward` returns at least:

    xy      [targets, modes, steps, 2], in the target's frame
    prob    [targets, modes]
    anchor  [targets, 2] and
    frame   [targets, 2, 2]: `xy @ frame.mT + anchor` is in the scene's frame
    index   [targets, 2], the scene and agent of each
    focal   [scenes], the row of each scene's focal agent
    """

    uses_every_parameter = False  # if every step does, DDP need not search for the unused ones
    whole_map = False  # whether it reads `Batch.map`, or the source's details that come with it
    compiles_whole = False  # whether --compile takes in its features and its loss, and may pad its batches
    allows_inference_mode = False  # whether it may forecast in PyTorch's inference mode, whose calls cost less
    joint = False  # whether mode k of all a scene's agents is one world
    reads_future = False  # whether `forward` takes the batch with its future too, in the passes that feed the loss
    forecasts = True  # if not, as in pre-training, it is judged by its loss alone
    run_progress = RunProgress()

    def __init_subclass__(cls, **options: Any) -> None:
        """Keep three promises from being inherited, since a subclass may break what its parent kept.

        It may read fields that are not padded (`compiles_whole`), keep a tensor from a forecast for training
        (`allows_inference_mode`), or build other inputs (`host_builder`).
        """
        super().__init_subclass__(**options)
        cls.compiles_whole = vars(cls).get("compiles_whole", False)
        cls.allows_inference_mode = vars(cls).get("allows_inference_mode", False)
        cls.host_builder = vars(cls).get("host_builder", Forecaster.host_builder)  # type: ignore[method-assign]

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__()
        shared = SharedKeys.read(cfg)
        self.num_modes, self.step_s = shared.g_num_modes, shared.g_step_s
        self.obs_len, self.pred_len = shared.g_obs_len, shared.g_pred_len
        self.register_buffer("_place", torch.zeros(0), persistent=False)  # follows `.to`, even without weights

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_place").device

    def pre_process(self, data: Batch) -> Any:
        if data.inputs is not None:
            return data.inputs
        with torch.autocast(self.device.type, enabled=False):  # half precision cannot hold a position
            return self.build_inputs(data if data.kind.device == self.device else to_device(data, self.device))

    def build_inputs(self, data: Batch) -> Any:
        """Build the network's inputs, from the batch. Its `future` is blank wherever a forecast is made."""
        raise NotImplementedError

    def host_builder(self) -> Callable[[Batch], Any] | None:
        """Return a function that does what `build_inputs` does in training, without the network, or None.

        In training on a GPU, the data workers then call it. That suits inputs whose sizes depend on the data, such as
        a graph's edges, since the host would have to wait for the GPU to learn each size. It must draw no
        random numbers.
        """
        return None

    def post_process(self, out: Tensors) -> Tensors:
        """Move the paths to the scene's frame: `traj_pred` and `prob_pred` of focal agents, `agent_*` of all."""
        if "xy" not in out:
            raise UserError(f"{type(self).__name__} gave no xy. If it forecasts nothing, set its `forecasts = False`.")
        with torch.autocast(self.device.type, enabled=False):
            xy = (out["xy"].flatten(1, 2) @ out["frame"].mT + out["anchor"][:, None]).view_as(out["xy"])
        result = {"agent_traj": xy, "agent_prob": out["prob"], "agent_index": out["index"]}
        if "error" in out:
            result["agent_error"] = out["error"]
        return result | {"traj_pred": xy[out["focal"]], "prob_pred": out["prob"][out["focal"]]}


class MeanLoss(nn.Module):
    """A loss that is a sum of means, each offered as its sum and its count.

    The trainer divides by the count over all ranks and micro-batches, so that no split changes the gradient. A term
    may be a vector of sums with a vector of counts, such as one a step; its means are then added up.
    """

    only_logged: tuple[str, ...] = ()  # the terms that are no part of the sum
    higher_is_better: tuple[str, ...] = ()  # those of them for which --rank_metric seeks the highest
    run_progress = RunProgress()

    def __init__(self, cfg: dict[str, Any], device: torch.device | str) -> None:
        super().__init__()
        self.cfg = cfg

    def terms(self, out: Tensors, data: Batch) -> Terms:
        """Return the sum and the count of each term, by its name."""
        raise NotImplementedError

    def counts(self, data: Batch) -> Tensor | None:
        """Return the terms' counts in one vector, if the data alone settle them. Else `--accumulate` costs a pass."""
        return None

    def forward(self, out: Tensors, data: Batch) -> Tensors:
        device = next(one.device for one in (out.get("xy"), out.get("index"), *out.values()) if isinstance(one, Tensor))
        terms = self.terms(out, to_device(data, device))
        means = {name: (total / count.clamp_min(1e-9)).sum() for name, (total, count) in terms.items()}
        return means | {"loss": torch.stack(self.summed(means)).sum()}

    def summed(self, means: Mapping[str, Any]) -> list[Any]:
        """Return those of the terms' means that add up to the loss."""
        if unknown := set(self.only_logged) - means.keys():
            raise UserError(f"{type(self).__name__}.only_logged names {some(unknown)}, which `terms` does not give.")
        return [mean for name, mean in means.items() if name not in self.only_logged]


def require_room(data: Batch, pairs: Sequence[int], most_pairs: float) -> None:
    """Refuse a scene with too many pairs of agents and map elements to search. `pairs` has each scene's number."""
    for scene_id, count in zip(data.ids, pairs, strict=True):
        if count > most_pairs:
            raise UserError(
                f"scene {scene_id} has {count:,} pairs of agents and map elements for this network to search. Give "
                "the scene fewer, or raise net.max_scene_pairs."
            )


def local_truth(out: Tensors, data: Batch) -> tuple[Tensor, Tensor]:
    """Return the targets' futures in their own frames, [targets, steps, 2], and their mask."""
    scene, agent = out["index"].unbind(1)
    return (data.future.xy[scene, agent] - out["anchor"][:, None]) @ out["frame"], data.future.valid[scene, agent]


def makes_forecasts(net: Any) -> bool:
    return getattr(net, "forecasts", True) is not False


def with_future(net: Any, labelled: Any) -> tuple[Any, ...]:
    """Return what a network's `forward` takes after its inputs, in a pass that feeds the loss."""
    return (labelled,) if getattr(net, "reads_future", False) else ()


def offers_terms(loss_fn: Any) -> bool:
    """Whether a loss can be taken as sums and counts: it is a `MeanLoss` that has kept its `forward`."""
    return isinstance(loss_fn, MeanLoss) and type(loss_fn).forward is MeanLoss.forward


@dataclass(frozen=True)
class LossWithoutKeys(Settings):
    """The settings of a loss that has no keys, so that any key given to it is reported as unread."""

    section = "loss"


def summed_distance(xy: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """Return each mode's distance from the truth, summed over the seen steps, with no gradient: [targets, modes].

    xy: [targets, modes, steps, 2]; truth: [targets, steps, 2]; valid: [targets, steps].
    """
    return (length(xy - truth[:, None]) * valid[:, None]).sum(2).detach()


def of_mode(values: Tensor, mode: Tensor) -> Tensor:
    """Pick one mode of each target: [targets, modes, steps, 2], [targets] -> [targets, steps, 2]."""
    return values.take_along_dim(mode[:, None, None, None], 1).squeeze(1)


def laplace_cost(xy: Tensor, scale: Tensor, truth: Tensor) -> Tensor:
    """Return the truth's negative log-likelihood under a Laplace distribution, x and y together: [..., 2] -> [...]."""
    return ((2 * scale).log() + (truth - xy).abs() / scale).sum(-1)
