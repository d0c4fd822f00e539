"""Builds the parts of an experiment from its config: data sets, network, loss, optimiser and evaluator."""

import inspect
import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from data.dataset import WAYS_TO_FIT, DatasetSettings, SceneDataset, SceneList
from data.shared_keys import SharedKeys
from data.spec import SPECS, Spec, find_spec
from data.store import Store
from data.vocabulary import Horizon
from evaluation.evaluator import TrajPredictionEvaluator
from loader.config import SECTIONS, Config, check_config
from loader.published import config_for, simpl_curve, warn_of_differences
from models.base import Forecaster
from utils.checkpoint import Checkpoint, Fit, check_weights, fit_of, load_checkpoint, plain
from utils.distributed import synchronise_batch_norm
from utils.errors import UserError, nearest
from utils.flags import RECIPE_DEFAULTS, SPLITS
from utils.optimizer import Optimizer, RunPlan, matches, matching_parameters
from utils.trust import allow, remember, require_shipped

_OPTIONAL_ARGS: dict[str, Any] = {
    **dict.fromkeys(("adv_cfg_path", "features_dir", "mode", *RECIPE_DEFAULTS)),
    **dict.fromkeys(("partial_weights", "shipped_only", "trust_code"), False),
    **dict.fromkeys(("set", "freeze"), ()),
}


class Loader:
    """Builds the data sets, network, loss, optimiser and evaluator that a config names.

    `args` needs `adv_cfg_path`, `features_dir`, `mode` and `data_aug`; other flags of train.py are optional. Without an
    `adv_cfg_path`, the config is that of the checkpoint given to `set_resume`, or the one that it is recognised as.
    `utils/trust.py` says which classes a checkpoint or a store may name, and what `trust_code` changes.
    """

    def __init__(
        self,
        args: Any,
        device: torch.device | str,
        is_ddp: bool = False,
        world_size: int = 1,
        local_rank: int = 0,
        verbose: bool = True,
    ) -> None:
        given = {name: getattr(args, name, None) for name in _OPTIONAL_ARGS}
        self.args = Namespace(**_OPTIONAL_ARGS | {name: value for name, value in given.items() if value is not None})
        self.device = torch.device(device)
        self.is_ddp, self.world_size, self.local_rank, self.verbose = is_ddp, world_size, local_rank, verbose
        self.checkpoint: Checkpoint | None = None
        self.checkpoint_path: str | Path | None = None
        self.weight_notes: list[str] = []  # what `get_model` left out of the checkpoint, and what it froze

    @cached_property
    def config(self) -> Config:
        config = Config.load(self.args.adv_cfg_path) if self.args.adv_cfg_path else self._checkpoints_config()
        config = config.overridden(self.args.set)
        for name in config.class_names() if self.args.trust_code or not config.stored_in else ():
            (allow if config.stored_in else remember)(name, config.folder)
        if self.checkpoint is not None and not self.args.partial_weights:
            if not config.stored_in:
                warn_of_differences(self.checkpoint, self.checkpoint_path, config)
            if "net.param_out" not in self._keys_given and (curve := simpl_curve(self.checkpoint, config)):
                self.print(f"note: net.param_out is {curve!r}, with which {self.checkpoint_path} continues a drive")
                config.sections["net"]["param_out"] = curve
        return config

    @property
    def _keys_given(self) -> set[str]:
        return {setting.partition("=")[0] for setting in self.args.set}

    def _checkpoints_config(self) -> Config:
        if self.checkpoint is None:
            raise UserError("name a config with --adv_cfg_path, such as config.routecast_av1_cfg, or a --model_path.")
        if "config" in self.checkpoint:
            config = Config.of(self.checkpoint, self.checkpoint_path)
        else:
            name, config = config_for(self.checkpoint, self.checkpoint_path)
            self.print(f"note: {self.checkpoint_path} is read as {name}, which its weights' names and shapes fit")
        if self.args.shipped_only:
            config = replace(config, folder=None)
        self.admit(config.class_names(), config.folder, self.checkpoint_path)
        return config

    @cached_property
    def spec(self) -> Spec:
        """The data set that the config is for, with the config's numbers of steps."""
        stored = (self.checkpoint or {}).get("spec")
        trained_on = find_spec(stored) if stored else None
        cfg, name = self.config["net"], self.config["eval"].get("data_ver")
        if trained_on is not None:  # it settles what a config of the user's own leaves out
            self.admit(trained_on.class_names, None, self.checkpoint_path)
            cfg.setdefault("g_step_s", trained_on.step_s)
            name = name or trained_on.name
        return SharedKeys.read(cfg).spec(str(name or "a data set with no name"), trained_on)

    def admit(self, class_names: list[Any], folder: str | None, named_by: object) -> None:
        """Apply `shipped_only` and `trust_code` to the classes that a stored file names. `folder` is the config's."""
        for name in class_names:
            if self.args.shipped_only:
                require_shipped(name, named_by)
            for place in (folder, None) if self.args.trust_code else ():
                allow(name, place)

    @property
    def reads_whole_map(self) -> bool:
        """Whether the network, or the config, asks for the whole map in the batch."""
        network = self.config.named_class("net")
        return bool(self.config["dataset"].get("whole_map") or getattr(network, "whole_map", False))

    def check_config(self, sections: Sequence[str] = SECTIONS) -> list[str]:
        """Refuse a wrong key or value before a run starts. Prints a warning for each idle key, and returns those."""
        warnings = check_config(self.config, sections, self._keys_given)
        for name in RECIPE_DEFAULTS:
            self.setting(name)
        self._check_data_ver()
        for warning in warnings:
            self.print(f"warning: {warning}")
        return warnings

    def _check_data_ver(self) -> None:
        """Refuse a shipped config whose data set is neither shipped, nor that of its checkpoint or features."""
        name = self.config["eval"].get("data_ver")
        if self.config.folder is not None or not isinstance(name, str) or name in SPECS:
            return
        known = set(SPECS)
        if stored := (self.checkpoint or {}).get("spec"):
            known.add(find_spec(stored).name)
        if self.args.features_dir:
            known.add(Store(Path(self.args.features_dir, self.args.mode)).data_ver)
        if name not in known:
            raise UserError(
                f"eval.data_ver is {name!r}, which is not the data set of the features. {nearest(name, known)}"
            )

    def setting(self, name: str) -> Any:
        """Return a flag's value; else the recipe's; else the default."""
        given = getattr(self.args, name)
        value = (RECIPE_DEFAULTS | self.config.recipe)[name] if given is None else given
        if value is None and name != "data_aug":
            raise UserError(f"recipe.{name} is None. Give a number there, or --{name}.")
        return value

    def set_resume(self, path: str | Path) -> None:
        """Name the checkpoint whose weights, optimiser state and config are to be loaded."""
        self.set_checkpoint(load_checkpoint(path), path)

    def set_checkpoint(self, checkpoint: Checkpoint | None, path: str | Path | None) -> None:
        """Use a checkpoint that is already in memory."""
        self.checkpoint, self.checkpoint_path = checkpoint, path
        for name in ("config", "spec"):  # both depend on it
            vars(self).pop(name, None)

    set_resmue = set_resume

    def print(self, info: object) -> None:
        if self.verbose:
            print(info, flush=True)

    def network_name(self) -> str:
        return str(self.config["net"]["network"]).rpartition(":")[2]

    def load(self) -> tuple[Any, Any, Any, Optimizer, Any]:
        self.check_config()
        dataset, model = self.get_dataset(), self.get_model()
        return dataset, model, self.get_loss_fn(), self.get_optimizer(model), self.get_evaluator()

    def get_dataset(self) -> Any:
        """Return one set in mode `test`, and else `(train_set, val_set)`. In mode `val`, the first may be None."""
        mode = self.args.mode
        if mode not in SPLITS:
            raise UserError(f"the mode is {mode!r}. {nearest(str(mode), SPLITS)}")
        if mode == "test":
            return self.get_split("test")
        try:
            train_set = self.get_split("train", training=True)
        except (UserError, OSError):
            if mode == "train":
                raise
            train_set = None
        return train_set, self.get_split("val")

    def get_split(self, split: str, training: bool = False, may_convert: bool = False, **options: Any) -> Any:
        """Build one split's data set. It also gets those keys of its config that its constructor names.

        Features that do not fit the config are refused, or with `may_convert` brought to its steps.
        """
        if not self.args.features_dir:
            raise UserError("name the folder that preprocess.py wrote with --features_dir.")
        folder, build = os.path.join(self.args.features_dir, split, ""), self.config.named_class("dataset")
        if may_convert and issubclass(build, SceneDataset):
            found = Store(folder)
            if self._misfit(found) or found.spec.lacks_motion_for(self.spec):
                return self.get_converted(self.args.features_dir, split, self.spec, training, **options)
        dataset = self._build_dataset(build, folder, split, training, options)
        store = getattr(dataset, "store", None)
        if isinstance(store, Store):
            self._open(store)
            if misfit := self._misfit(store):
                raise UserError(misfit)
        return dataset

    def get_converted(
        self, features_dir: str, split: str, model: Spec | None, training: bool = False, **options: Any
    ) -> SceneDataset:
        """Build the data set of any features, whose scenes are brought to the steps of `model` as they are read."""
        folder, build = os.path.join(features_dir, split, ""), self.config.named_class("dataset")
        if model is None or not issubclass(build, SceneDataset):
            raise UserError(f"{folder} cannot be mixed in: {build.__name__} does not derive from SceneDataset.")
        own_steps = Store(folder).spec.horizon._asdict()
        dataset = self._build_dataset(build, folder, split, training, options | own_steps)
        self._open(dataset.store)
        dataset.convert_for(model)
        return dataset

    def _open(self, store: Store) -> None:
        self.admit(store.spec.class_names, self.config.folder, store.folder)
        if self.reads_whole_map:
            store.read_whole_map()

    def get_scenes(self, scenes: SceneList, agents: str) -> SceneDataset:
        """Build the config's data set, which must derive from ours, over scenes in memory."""
        dataset = self._build_dataset(self.config.named_class("dataset"), scenes, "test")
        dataset.agents = agents
        return dataset

    def _build_dataset(
        self, build: type, place: str | SceneList, split: str, training: bool = False, options: dict | None = None
    ) -> Any:
        cfg = self.config["dataset"]
        usual = {"mode": split, "obs_len": cfg["g_obs_len"], "pred_len": cfg["g_pred_len"], "verbose": self.verbose}
        if split != "test":
            usual["aug"] = training and bool(self.setting("data_aug"))
        given = cfg | (options or {})
        usual |= {key: value for key, value in (options or {}).items() if key in Horizon._fields}
        extra = {key: given[key] for key in list(inspect.signature(build).parameters)[1:] if key in given}
        dataset = build(place, **extra | usual)
        if not hasattr(dataset, "collate_fn"):
            raise UserError(f"dataset.dataset is {cfg['dataset']!r}: it is not a data set, since it has no collate_fn.")
        if isinstance(dataset, SceneDataset):  # a subclass's constructor may not name our keys, which then still hold
            for key, default in (DatasetSettings.defaults() | {"agents": "all"}).items():
                if key in given and key not in extra and plain(getattr(dataset, key, None)) == default:
                    setattr(dataset, key, given[key])
        return dataset

    def _misfit(self, store: Store) -> str:
        """Say how a store's rate or horizons do not serve the config, or return "". A user's may name no rate."""
        cfg = self.config["dataset"]
        if not issubclass(self.config.named_class("net"), Forecaster):
            cfg.setdefault("g_step_s", store.spec.step_s)
        wanted = SharedKeys.read(cfg).spec(str(self.config["eval"].get("data_ver", store.data_ver)))
        if store.spec.serves(wanted):
            return ""
        return (
            f"{store.folder} holds {store.data_ver} features: {store.spec}. The config is for {wanted}. {WAYS_TO_FIT}"
        )

    def build_network(self, device: torch.device) -> Any:
        """Build the bare network with fresh weights, and check the checkpoint against it."""
        build = self.config.named_class("net")
        if not issubclass(build, nn.Module):
            raise UserError(f"the network {self.config['net']['network']} is not a torch.nn.Module.")
        self._adopt_keys_shown(build)
        model = build(self.config["net"], device)
        self.print(parameter_table(model))
        if self.checkpoint is not None and self.args.partial_weights:
            fit = partial_fit(model, self.checkpoint["state_dict"], self.checkpoint_path)
            self._note_weights(describe_fit(fit, self.checkpoint_path))
        elif self.checkpoint is not None:
            check_weights(model, self.checkpoint["state_dict"], self.checkpoint_path)
        return model

    def _note_weights(self, note: str) -> None:
        self.weight_notes.append(note)
        self.print(note)

    def _adopt_keys_shown(self, build: type) -> None:
        """Set the keys that a network can tell from the shapes of its weights, unless `--set` gave them."""
        if self.checkpoint is None or self.args.partial_weights or not hasattr(build, "keys_shown_by"):
            return
        cfg = self.config.sections["net"]
        for key, value in build.keys_shown_by(self.checkpoint["state_dict"], cfg).items():
            if cfg.get(key) != value and f"net.{key}" not in self._keys_given:
                self.print(f"note: net.{key} is {value!r}, as the shapes in {self.checkpoint_path} show")
                cfg[key] = value

    def get_model(self) -> Any:
        """Build the network with the checkpoint's weights, on the device, and with `is_ddp` wrapped in DDP."""
        model = self.build_network(self.device)
        if self.checkpoint is not None:
            self._load_weights(model, self.checkpoint["state_dict"])
        model.to(self.device)
        is_shared = self.is_ddp and is_trainable(model)
        if is_shared:
            model = synchronise_batch_norm(model, self.device)
        self.apply_freeze(model)  # after its batch norms are replaced, and before DDP notes what it trains
        return distribute(model, self.device) if is_shared else model

    def _load_weights(self, model: nn.Module, weights: dict[str, Any]) -> None:
        if self.args.partial_weights:
            weights = model.state_dict() | {key: weights[key] for key in fit_of(model, weights).fitting}
        model.load_state_dict(weights)

    def apply_freeze(self, model: nn.Module) -> None:
        if self.args.freeze:
            self._note_weights(freeze(model, self.args.freeze))

    def get_loss_fn(self) -> Any:
        loss_fn = self.config.named_class("loss")(self.config["loss"], self.device)
        return loss_fn.to(self.device) if isinstance(loss_fn, nn.Module) else loss_fn

    def get_evaluator(self) -> Any:
        build = self.config.named_class("eval")
        return build(self._our_eval_cfg() if issubclass(build, TrajPredictionEvaluator) else self.config["eval"])

    def get_scoring(self) -> TrajPredictionEvaluator:
        """Return the holder of the config's metrics: its evaluator if that derives from ours, and else ours."""
        build = self.evaluator_type()
        is_ours = build is not None and issubclass(build, TrajPredictionEvaluator)
        return self.get_evaluator() if is_ours else TrajPredictionEvaluator(self._our_eval_cfg())

    def evaluator_type(self) -> type | None:
        """Return the config's evaluator class, or None if a checkpoint was passed on without it."""
        return self.config.class_if_found("eval")

    def _our_eval_cfg(self) -> dict[str, Any]:
        return self.config["eval"] | {"config_folder": self.config.folder}

    def get_optimizer(self, model: nn.Module, plan: RunPlan | None = None) -> Optimizer:
        plan = plan or RunPlan(epochs=self.setting("train_epoches"))
        optimizer = Optimizer(unwrap(model), self.config["opt"], self.world_size, plan, self.config.opt_class)
        if self.checkpoint is not None:
            optimizer.set_epoch(int(self.checkpoint.get("epoch", 0)))
            if self.checkpoint.get("opt_state"):
                optimizer.load_state_dict(self.checkpoint["opt_state"])
        return optimizer


# --- Any network, once it is built ---


# DDP's option to copy rank 0's buffers at each step, by the name that it has in this version of PyTorch.
_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
_SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"


def is_trainable(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def distribute(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    """Wrap a network in DDP, which is quicker if the network says that it `uses_every_parameter`."""
    is_static = getattr(model, "uses_every_parameter", False)
    options: dict[str, Any] = {
        "device_ids": [device] if device.type == "cuda" else None,
        "find_unused_parameters": not is_static,
        _SYNC_BUFFERS: not is_static,
    }
    return DistributedDataParallel(model, **options)


def unwrap(model: Any) -> Any:
    return model.module if isinstance(model, DistributedDataParallel) else model


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def parameter_table(model: nn.Module) -> str:
    counts = {name: count_parameters(part) for name, part in model.named_children()}
    counts |= {name: parameter.numel() for name, parameter in model.named_parameters(recurse=False)}
    rows = [*counts.items(), ("total", count_parameters(model))]
    return "\n".join([f"{type(model).__name__} parameters", *(f"  {name:<20}{count:>14,}" for name, count in rows)])


# --- Fine-tuning: weights that fit only in part, and frozen parameters ---


def partial_fit(model: nn.Module, weights: Mapping[str, Any], path: object) -> Fit:
    fit = fit_of(model, weights)
    if not fit.fitting:
        raise UserError(
            f"no tensor of {path} has the name and the shape of one in {type(model).__name__}, so --partial_weights "
            "would load nothing. Is it a checkpoint of this model?"
        )
    return fit


def describe_fit(fit: Fit, path: object) -> str:
    """Say how many tensors are loaded, and list every one that is not."""
    tensors = len(fit.fitting) + len(fit.lacking) + len(fit.other_shape)
    lines = [f"{len(fit.fitting)} of the network's {tensors} tensors come from {path}"]
    lists = {
        "start afresh, since the checkpoint has another shape": fit.other_shape,
        "start afresh, since the checkpoint lacks them": fit.lacking,
        "are not used, since the network lacks them": fit.extra,
    }
    for reason, names in lists.items():
        if names:
            lines += [f"  these {reason}:", *(f"    {name}" for name in names)]
    return "\n".join(lines)


def freeze(model: nn.Module, patterns: Sequence[str]) -> str:
    """Freeze the parameters that the patterns fit, and their batch norms' statistics. Returns a summary."""
    frozen = {parameter for pattern in patterns for parameter in matching_parameters(model, pattern, "--freeze")}
    for parameter in frozen:
        parameter.requires_grad_(False)
    if not is_trainable(model):
        raise UserError(f"--freeze {' '.join(patterns)} leaves no parameter to train.")

    for name, module in model.named_modules():
        if isinstance(module, _NormBase):
            has_frozen_weights = module.affine and frozen.issuperset(module.parameters())
            if has_frozen_weights or any(matches(f"{name}.running_mean", pattern) for pattern in patterns):
                module.train = MethodType(_stay_in_evaluation, module)  # type: ignore[method-assign]
                module.train()
    count = sum(parameter.numel() for parameter in frozen)
    return f"frozen by {' '.join(patterns)}: {count:,} of {count_parameters(model):,} parameters"


def _stay_in_evaluation(norm: nn.Module, mode: bool = True) -> nn.Module:
    """Stand in for a frozen norm's `train`, in which each batch would move its running statistics."""
    return nn.Module.train(norm, False)
