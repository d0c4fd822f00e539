"""Builds the parts of an experiment from its config."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from data.dataset import SceneDataset
from data.scene_list import SceneList
from data.shared_keys import SharedKeys
from data.spec import SPECS, Spec, find_spec
from data.store import Store
from evaluation.evaluator import TrajPredictionEvaluator
from loader.config import SECTIONS, Config
from loader.config_check import check_recipe, check_sections
from loader.fine_tuning import describe_fit, freeze, partial_fit
from loader.network import distribute, is_trainable, parameter_table, unwrap
from loader.published import config_for, warn_of_differences
from models.base import Forecaster
from utils.checkpoint import Checkpoint, check_weights, fit_of, load_checkpoint
from utils.errors import UserError, nearest
from utils.flags import RECIPE_DEFAULTS, SPLITS
from utils.memory import naming_sizes
from utils.moved import moved_names
from utils.optimizer import Optimizer
from utils.scheduler_replay import RunPlan
from utils.stored_names import require_shipped
from utils.sync_norm import synchronise_batch_norm

__getattr__ = moved_names(__name__)


class Loader:
    """`args` needs `adv_cfg_path`, `features_dir`, `mode` and `data_aug`; other flags of train.py are optional.

    Without an `adv_cfg_path`, the config is that of the checkpoint given to `set_resume`, or the one that it is
    recognised as. With `args.shipped_only`, a checkpoint or a store may name none but Lanecast's own classes.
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
        self.args, self.device = args, torch.device(device)
        self.is_ddp, self.world_size, self.local_rank, self.verbose = is_ddp, world_size, local_rank, verbose
        self.checkpoint: Checkpoint | None = None
        self.checkpoint_path: str | Path | None = None
        self.partial_weights: bool = getattr(args, "partial_weights", False)
        self.freeze: list[str] = list(getattr(args, "freeze", None) or ())
        self.weight_notes: list[str] = []  # what `get_model` left out of the checkpoint, and what it froze

    @cached_property
    def config(self) -> Config:
        changes = getattr(self.args, "set", None) or ()
        if not self.args.adv_cfg_path:
            return self._checkpoints_config().overridden(changes)
        config = Config.load(self.args.adv_cfg_path).overridden(changes)
        if self.checkpoint is not None and not self.partial_weights:
            warn_of_differences(self.checkpoint, self.checkpoint_path, config)
        return config

    def _checkpoints_config(self) -> Config:
        if self.checkpoint is None:
            raise UserError("name a config with --adv_cfg_path, such as config.lanecast_av1_cfg, or give --model_path.")
        if "config" in self.checkpoint:
            config = Config.of(self.checkpoint, self.checkpoint_path)
        else:
            name, config = config_for(self.checkpoint, self.checkpoint_path)
            self.print(f"note: {self.checkpoint_path} is read as {name}, which its weights' names and shapes fit")
        if self._shipped_only:
            config = replace(config, folder=None)
            self._vet(config.class_names(), self.checkpoint_path)
        return config

    @cached_property
    def spec(self) -> Spec:
        """The data set that the config is for, with the config's numbers of steps."""
        stored = (self.checkpoint or {}).get("spec")
        trained_on = find_spec(stored) if stored else None
        cfg, name = self.config["net"], self.config["eval"].get("data_ver")
        if trained_on is not None:  # it settles what a config of the user's own leaves out
            self._vet(trained_on.class_names, self.checkpoint_path)
            cfg.setdefault("g_step_s", trained_on.step_s)
            name = name or trained_on.name
        return SharedKeys.read(cfg).spec(str(name or "a data set with no name"), trained_on)

    @property
    def _shipped_only(self) -> bool:
        return getattr(self.args, "shipped_only", False)

    def _vet(self, class_names: list[Any], named_by: object) -> None:
        for name in class_names if self._shipped_only else ():
            require_shipped(name, named_by)

    @property
    def reads_whole_map(self) -> bool:
        """Whether the network, or the config, asks for the whole map in the batch."""
        network = self.config.named_class("net")
        return bool(self.config["dataset"].get("whole_map") or getattr(network, "whole_map", False))

    def check_config(self, sections: Sequence[str] = SECTIONS) -> list[str]:
        """Refuse a wrong value before a run starts. Prints a warning for each idle key, and returns those."""
        warnings = check_sections(self.config, sections) + check_recipe(self.config)
        for name in RECIPE_DEFAULTS:
            self.setting(name)
        self._check_data_ver()
        for warning in warnings:
            self.print(f"warning: {warning}")
        return warnings

    def _check_data_ver(self) -> None:
        """A shipped config is for a shipped data set, or for the one of its checkpoint or its features."""
        name = self.config["eval"].get("data_ver")
        if self.config.folder is not None or not isinstance(name, str) or name in SPECS:
            return
        known = set(SPECS)
        if stored := (self.checkpoint or {}).get("spec"):
            known.add(find_spec(stored).name)
        if features_dir := getattr(self.args, "features_dir", None):
            known.add(Store(Path(features_dir, self.args.mode)).data_ver)
        if name not in known:
            raise UserError(
                f"eval.data_ver is {name!r}, which is not the data set of the features. {nearest(name, known)}"
            )

    def setting(self, name: str) -> Any:
        """A flag's value; else the recipe's; else the default."""
        given = getattr(self.args, name, None)
        value = (RECIPE_DEFAULTS | self.config.recipe)[name] if given is None else given
        if value is None and name != "data_aug":
            raise UserError(f"recipe.{name} is None. Give a number there, or --{name}.")
        return value

    def set_resume(self, path: str | Path) -> None:
        self.checkpoint, self.checkpoint_path = load_checkpoint(path), path

    set_resmue = set_resume

    def print(self, info: object) -> None:
        if self.verbose:
            print(info, flush=True)

    def network_name(self) -> str:
        return str(self.config["net"]["network"]).rpartition(":")[2]

    def load(self) -> tuple[Any, Any, Any, Optimizer, Any]:
        dataset, model = self.get_dataset(), self.get_model()
        return dataset, model, self.get_loss_fn(), self.get_optimizer(model), self.get_evaluator()

    def get_dataset(self) -> Any:
        """One set in mode `test`; else `(train_set, val_set)`. In mode `val`, `train_set` may be None."""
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

    def get_split(self, split: str, training: bool = False, **options: Any) -> Any:
        """Beyond the usual arguments, a data set gets those keys of its config that its constructor names."""
        if not self.args.features_dir:
            raise UserError("name the folder that preprocess.py wrote with --features_dir.")
        folder = os.path.join(self.args.features_dir, split, "")
        dataset = self._build_dataset(self.config.named_class("dataset"), folder, split, training, options)
        store = getattr(dataset, "store", None)
        if isinstance(store, Store):
            self._vet(store.spec.class_names, store.folder)
            self._require_fit(store)
            if self.reads_whole_map:
                store.read_whole_map()
        return dataset

    def get_scenes(self, scenes: SceneList, agents: str) -> SceneDataset:
        """The config's data set over scenes in memory, if it derives from ours; else ours."""
        build = self.config.named_class("dataset")
        dataset = self._build_dataset(build if issubclass(build, SceneDataset) else SceneDataset, scenes, "test")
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
        extra = {key: given[key] for key in list(inspect.signature(build).parameters)[1:] if key in given}
        return build(place, **extra | usual)

    def _require_fit(self, store: Store) -> None:
        """A config of the user's own may name no data set and no rate. Then it is taken at its word."""
        cfg = self.config["dataset"]
        if not issubclass(self.config.named_class("net"), Forecaster):
            cfg.setdefault("g_step_s", store.spec.step_s)
        wanted = SharedKeys.read(cfg).spec(str(self.config["eval"].get("data_ver", store.data_ver)))
        if not store.spec.serves(wanted):
            raise UserError(
                f"{store.folder} holds {store.data_ver} features: {store.spec}. The config is for {wanted}. Use a "
                f"config for {store.data_ver}, or set eval.data_ver, g_obs_len, g_pred_len and g_step_s to match."
            )

    def build_network(self, device: torch.device) -> Any:
        """The bare network, with fresh weights, checked against the checkpoint."""
        build = self.config.named_class("net")
        if not issubclass(build, nn.Module):
            raise UserError(f"the network {self.config['net']['network']} is not a torch.nn.Module.")
        self._adopt_keys_shown(build)
        with naming_sizes(self.config["net"]):
            model = build(self.config["net"], device)
        self.print(parameter_table(model))
        if self.checkpoint is not None and self.partial_weights:
            fit = partial_fit(model, self.checkpoint["state_dict"], self.checkpoint_path)
            self._note_weights(describe_fit(fit, self.checkpoint_path))
        elif self.checkpoint is not None:
            check_weights(model, self.checkpoint["state_dict"], self.checkpoint_path)
        return model

    def _note_weights(self, note: str) -> None:
        self.weight_notes.append(note)
        self.print(note)

    def _adopt_keys_shown(self, build: type) -> None:
        """A network may know some of its keys from the shapes of a checkpoint's weights. `--set` has the last word."""
        if self.checkpoint is None or self.partial_weights or not hasattr(build, "keys_shown_by"):
            return
        cfg = self.config.sections["net"]
        given = {setting.partition("=")[0] for setting in getattr(self.args, "set", None) or ()}
        for key, value in build.keys_shown_by(self.checkpoint["state_dict"], cfg).items():
            if cfg.get(key) != value and f"net.{key}" not in given:
                self.print(f"note: net.{key} is {value!r}, as the shapes in {self.checkpoint_path} show")
                cfg[key] = value

    def get_model(self) -> Any:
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
        if self.partial_weights:
            weights = model.state_dict() | {key: weights[key] for key in fit_of(model, weights).fitting}
        model.load_state_dict(weights)

    def apply_freeze(self, model: nn.Module) -> None:
        if self.freeze:
            self._note_weights(freeze(model, self.freeze))

    def get_loss_fn(self) -> Any:
        loss_fn = self.config.named_class("loss")(self.config["loss"], self.device)
        return loss_fn.to(self.device) if isinstance(loss_fn, nn.Module) else loss_fn

    def get_evaluator(self) -> Any:
        build = self.config.named_class("eval")
        return build(self._our_eval_cfg() if issubclass(build, TrajPredictionEvaluator) else self.config["eval"])

    def get_scoring(self) -> TrajPredictionEvaluator:
        """The holder of the config's metrics: its evaluator if that derives from ours, and else ours."""
        build = self.evaluator_type()
        is_ours = build is not None and issubclass(build, TrajPredictionEvaluator)
        return self.get_evaluator() if is_ours else TrajPredictionEvaluator(self._our_eval_cfg())

    def evaluator_type(self) -> type | None:
        """None if it cannot be found. A checkpoint that was passed on without its evaluator can still be scored."""
        return self.config.class_if_found("eval")

    def _our_eval_cfg(self) -> dict[str, Any]:
        return self.config["eval"] | {"config_folder": self.config.folder}

    def get_optimizer(self, model: nn.Module, plan: RunPlan | None = None) -> Optimizer:
        cfg = self.config["opt"]
        cfg["T_max"] = cfg.get("T_max") or self.setting("train_epoches")
        plan = plan or RunPlan(epochs=self.setting("train_epoches"))
        optimizer = Optimizer(unwrap(model), cfg, self.world_size, plan, self.config.opt_class)
        if self.checkpoint is not None:
            optimizer.set_epoch(int(self.checkpoint.get("epoch", 0)))
            if self.checkpoint.get("opt_state"):
                optimizer.load_state_dict(self.checkpoint["opt_state"])
        return optimizer
