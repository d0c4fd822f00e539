"""Checkpoints that the code of SIMPL, QCNet, EMP or HiVT wrote. Each is known by the names and shapes of its weights.

It stands for one of the shipped configs, with the changes that its own `hyper_parameters` record.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from data.collate import batch_of
from data.scene import Scene
from data.spec import AV2
from loader.config import SECTIONS, Config
from models.simpl import Simpl, SimplSettings
from utils.checkpoint import Checkpoint, check_weights, plain
from utils.errors import UserError, some


@dataclass(frozen=True)
class _Family:
    """How the authors' hyper-parameters map to our keys. One that has the name of a key of `net` needs no entry."""

    renamed: dict[str, str] = field(default_factory=dict)  # to "section.key", or to a "g_" key of every section
    fixed: dict[str, Any] = field(default_factory=dict)  # the only values that are implemented


_OPTIMISER = {"lr": "opt.init_lr", "weight_decay": "opt.weight_decay"}
_STEPS = {"historical_steps": "g_obs_len", "future_steps": "g_pred_len"}
_MODES_AND_EPOCHS = {"num_modes": "g_num_modes", "T_max": "recipe.train_epoches"}
_SIMPL = _Family()
_QCNET = _Family(
    renamed=_OPTIMISER | _MODES_AND_EPOCHS | {"num_historical_steps": "g_obs_len", "num_future_steps": "g_pred_len"},
    fixed={"dataset": "argoverse_v2", "input_dim": 2, "output_dim": 2, "output_head": False},
)
_EMP = _Family(
    renamed=_OPTIMISER | _STEPS | {"epochs": "recipe.train_epoches", "warmup_epochs": "opt.T_warmup"},
    fixed={"mlp_ratio": 4, "qkv_bias": False},
)
_HIVT = _Family(renamed=_OPTIMISER | _STEPS | _MODES_AND_EPOCHS, fixed={"rotate": True, "node_dim": 2, "edge_dim": 2})
_SIMPL_AV1_CHANNELS = 3
_HIVT_SMALL_WIDTH = 64
_DRIVE_M_S = 10.0


def config_for(checkpoint: Checkpoint, path: object) -> tuple[str, Config]:
    """Return the name of the shipped config that a checkpoint stands for, and that config with its changes."""
    found = _recognise(checkpoint["state_dict"])
    if found is None:
        raise UserError(
            f"{path} carries no config, and is not a checkpoint of SIMPL, QCNet, EMP or HiVT. Name its config with "
            "--adv_cfg_path."
        )
    name, family = found
    config = Config.shipped(name)
    stated = plain(checkpoint.get("hyper_parameters", {}))
    for key, only in family.fixed.items():
        if stated.get(key, only) != only:
            raise UserError(f"{path} was trained with {key}={stated[key]!r}, and only {only!r} is implemented here.")

    places = {key: f"net.{key}" for key in config.defaults("net") if not key.startswith("g_")} | family.renamed
    sections, recipe = {section: config[section] for section in SECTIONS}, dict(config.recipe)
    for key in stated.keys() & places.keys():
        section, _, our_key = places[key].rpartition(".")
        if section == "recipe":
            recipe[our_key] = stated[key]
            continue
        for changed in [section] if section else SECTIONS:
            sections[changed][our_key] = stated[key]
    return f"config.{name}", replace(config, sections=sections, recipe=recipe, stored_in=str(path))


def warn_of_differences(checkpoint: Checkpoint, path: object, config: Config) -> None:
    """Warn where a named config differs from the file's settings, such as a radius, which no shape shows."""
    found = _recognise(checkpoint["state_dict"]) if checkpoint.get("hyper_parameters") else None
    if found is None or Config.shipped(found[0])["net"]["network"] != config["net"]["network"]:
        return
    _, trained_with = config_for(checkpoint, path)
    if changes := [change for change in config.differences(trained_with) if change.startswith("net.")]:
        warnings.warn(f"the config differs from what {path} was trained with: {some(changes)}", stacklevel=2)


def simpl_curve(checkpoint: Checkpoint, config: Config) -> str | None:
    """Return the curve that weights from SIMPL's own code were trained for, if it is not the config's.

    Its two curves have the same shapes, but only the right one continues a straight drive.
    """
    cfg, weights = config["net"], checkpoint["state_dict"]
    if "config" in checkpoint or str(cfg["network"]).removeprefix("lanecast.") != "models.simpl:Simpl":
        return None
    errors_m = {}
    for curve in ("bezier", "monomial"):
        try:
            with torch.random.fork_rng([]):
                net = Simpl(cfg | {"param_out": curve}, "cpu")
            check_weights(net, weights, curve)
        except UserError:  # the head has no curve, or the fault is reported when the real network is built
            return None
        net.load_state_dict(weights)
        errors_m[curve] = _straight_drive_error_m(net.eval())
    best, other = sorted(errors_m, key=errors_m.__getitem__)
    return best if errors_m[best] < errors_m[other] / 2 and best != SimplSettings.read(cfg).param_out else None


@torch.no_grad()
def _straight_drive_error_m(net: Simpl) -> float:
    """Return the mean error of the most probable mode, for a car that keeps its speed along one straight lane."""
    spec = replace(AV2, step_s=net.step_s, obs_len=net.obs_len, pred_len=net.pred_len)
    x = _DRIVE_M_S * spec.step_s * np.arange(1 - spec.obs_len, 1 + spec.pred_len)
    tracks = {"track_id": "car", "timestep": range(spec.obs_len), "x": x[: spec.obs_len], "y": 0.0}
    scene = Scene.from_dataframe(pd.DataFrame(tracks), [[(x[0], 0), (2 * x[-1], 0)]], data_ver=spec)
    out = net.post_process(net(net.pre_process(batch_of([scene]))))
    path = out["traj_pred"][0, out["prob_pred"][0].argmax()].numpy()
    return float(np.hypot(path[:, 0] - x[spec.obs_len :], path[:, 1]).mean())


def _recognise(weights: Mapping[str, Any]) -> tuple[str, _Family] | None:
    def shape(key: str) -> tuple[int, ...]:
        return tuple(getattr(weights.get(key), "shape", ()))

    if shape("decoder.traj_emb_h0"):
        return "qcnet_av2_cfg", _QCNET
    if shape("net.actor_type_embed"):
        return "emp_m_av2_cfg" if shape("net.decoder.loc.4.weight") else "emp_d_av2_cfg", _EMP
    if width := shape("global_interactor.norm.weight"):
        return "hivt_64_av1_cfg" if width == (_HIVT_SMALL_WIDTH,) else "hivt_128_av1_cfg", _HIVT
    if channels := shape("actor_net.groups.0.0.conv1.weight")[1:2]:
        return "simpl_av1_cfg" if channels == (_SIMPL_AV1_CHANNELS,) else "simpl_av2_cfg", _SIMPL
    return None
