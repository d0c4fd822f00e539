"""Released names that now live elsewhere. Imports and "module:Class" strings that use them keep working."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PREFIX = __name__.removesuffix("utils.moved")  # "lanecast." once installed

MODULES = {
    "data.av1": "data.readers.av1",
    "data.av1_csv": "data.readers.av1_csv",
    "data.av1_map": "data.readers.av1_map",
    "data.av2": "data.readers.av2",
    "data.av2_map": "data.readers.av2_map",
    "data.convert": "data.readers.convert",
    "data.reading": "data.readers.reading",
    "data.record": "data.store.record",
    "data.sources": "data.readers.argoverse",
    "data.split": "evaluation.split",
    "data.store_writer": "data.store.writer",
    "loader.monitor": "training.monitor",
    "loader.resolve": "utils.resolve",
    "loader.run": "training.run",
    "loader.step": "training.step",
    "loader.validate": "training.validate",
    "models.attack": "evaluation.attack",
    "models.lanecast.select": "models.select",
    "utils.batch": "data.batch",
    "utils.ensemble": "evaluation.ensemble",
    "utils.evaluator": "evaluation.evaluator",
    "utils.forecast": "evaluation.forecast",
    "utils.logger": "training.logger",
    "utils.metrics": "evaluation.metrics.displacement",
    "utils.path_table": "evaluation.path_table",
    "utils.plot": "evaluation.plot",
    "utils.predictions": "evaluation.predictions",
    "utils.report": "evaluation.report",
    "utils.scores": "evaluation.scores",
    "utils.submission": "evaluation.submission",
    "utils.truth": "evaluation.truth",
    "utils.vocabulary": "data.vocabulary",
    "utils.worlds": "evaluation.worlds",
}

# For a module, the names that it has handed on, each with its new "module:name".
NAMES = {
    "config.base": {
        "ConstantVelocityAv1": "config.constant_velocity:ConstantVelocityAv1",
        "LanecastAv1": "config.lanecast:LanecastAv1",
        "LanecastAv2": "config.lanecast:LanecastAv2",
        "LanecastLarge": "config.lanecast:LanecastLarge",
        "SimplAv1": "config.simpl:SimplAv1",
        "SimplAv2": "config.simpl:SimplAv2",
    },
    "data.lanes": {"PIECE_LENGTH_M": "data.spec:PIECE_LENGTH_M"},
    "data.readers.argoverse": {
        "Reader": "data.readers.source:CityReader",
        "SPLIT_FOLDERS": "data.readers.folders:SPLIT_FOLDERS",
    },
    "data.readers.av1_map": {
        "CITY_CODES": "data.readers.av1_files:CITY_CODES",
        "map_name": "data.readers.av1_files:map_name",
    },
    "data.readers.convert": {"from_dataframe": "data.readers.frame:from_dataframe"},
    "data.store.reader": {
        "FORMAT": "data.store.manifest:FORMAT",
        "UNFINISHED": "data.store.manifest:UNFINISHED",
        "VERSION": "data.store.manifest:VERSION",
        "map_table": "data.store.shard:map_table",
    },
    "data.vocabulary": {"HORIZONS": "data.spec:HORIZONS"},
    "evaluation.report": {
        "Estimates": "evaluation.intervals:Estimates",
        "RESAMPLES": "evaluation.intervals:RESAMPLES",
        "bootstrap": "evaluation.intervals:bootstrap",
    },
    "evaluation.worlds": {"world_metrics": "evaluation.metrics.multi_agent:world_metrics"},
    "loader.forecasts": {
        "from_file": "evaluation.from_files:from_file",
        "from_files": "evaluation.from_files:from_files",
    },
    "loader.loader": {"count_parameters": "loader.network:count_parameters"},
    "loader.pipeline": {"split_scenes": "evaluation.from_batch:split_scenes"},
    "models.lanecast.layers": {
        "Reader": "models.lanecast.layers:CrossAttention",
        "feel_lanes": "models.lanecast.lane_relative:lane_relative_features",
    },
    "models.lanecast.views": {
        "LANE_CHANNELS": "models.lanecast.features:LANE_CHANNELS",
        "NEIGHBOUR_CHANNELS": "models.lanecast.features:NEIGHBOUR_CHANNELS",
        "RANGE_M": "models.lanecast.features:RANGE_M",
        "SPEED_M_S": "models.lanecast.features:SPEED_M_S",
    },
    "utils.geometry": {"last_seen": "utils.masks:last_seen"},
}


class _MovedModules(MetaPathFinder, Loader):
    """Answers an import of an old module name with the new module itself, so that no class exists twice."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname.startswith(PREFIX) and fullname.removeprefix(PREFIX) in MODULES:
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        new_name = MODULES[module.__name__.removeprefix(PREFIX)]
        sys.modules[module.__name__] = import_module(PREFIX + new_name)


def find_moved_modules() -> None:
    sys.meta_path.append(_MovedModules())


def moved_names(module_name: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module in `NAMES`. It imports a name's new home only when the name is asked for."""
    homes = NAMES[module_name.removeprefix(PREFIX)]

    def find(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return [own for own in vars(sys.modules[module_name]) if not own.startswith("_")] + list(homes)
        if name not in homes:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        home, _, new_name = homes[name].partition(":")
        return getattr(import_module(PREFIX + home), new_name)

    return find


def current_name(reference: str) -> str:
    """A "module:Class" in one spelling, whichever release wrote it, in a clone or installed."""
    module_name, _, name = reference.removeprefix("lanecast.").partition(":")
    module_name = MODULES.get(module_name, module_name)
    return NAMES.get(module_name, {}).get(name, f"{module_name}:{name}")
