"""The forecasts of one or more models, scene by scene in a split's order."""

import math
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from data.batch import Batch
from evaluation.attack import Attack
from evaluation.ensemble import ensemble
from evaluation.forecast import Forecast
from evaluation.from_batch import Rows, split_scenes
from evaluation.from_files import MAIN, Item
from evaluation.split import Split
from loader.batches import Batches
from loader.loader import Loader
from loader.network import count_parameters
from loader.parallel import get_cuda_device_ids, wrap_attack_multi_gpu, wrap_pipeline_multi_gpu
from loader.pipeline import Pipeline, require_finite
from utils.distributed import World
from utils.errors import UserError
from utils.moved import moved_names
from utils.tensors import to_device

__getattr__ = moved_names(__name__)


def by_scene(variants: dict[str, list[Rows]], modes: int) -> list[dict[str, Forecast]]:
    """From each variant's ensemble members, as rows, to one forecast for each scene and variant.

    The variants are the forecasts under test and, with --attack, those of the two disturbed inputs.
    """
    forecasts: dict[str, list[Forecast]] = {}
    for variant, members in variants.items():
        scenes_of_member = [split_scenes(rows) for rows in members]
        members_of_scene = zip(*scenes_of_member, strict=True)
        forecasts[variant] = [ensemble(same_scene, modes) for same_scene in members_of_scene]
    scenes = range(len(forecasts[MAIN]))
    return [{variant: forecasts[variant][scene] for variant in variants} for scene in scenes]


def _with_truths(scenes: list[dict[str, Forecast]], split: Split) -> Iterator[Item]:
    for forecasts in scenes:
        scene_id = forecasts[MAIN].scene_id
        if scene_id in split.scene_ids:
            yield split.truth(scene_id), forecasts


def load_network(loader: Loader) -> Any:
    net = loader.get_model().eval().requires_grad_(False)
    if loader.checkpoint is None and count_parameters(net):
        raise UserError(f"{loader.network_name()} needs trained weights. Name a checkpoint with --model_path.")
    if loader.args.compile:
        net.compile(dynamic=True)
    return net


class Models:
    """Every rank predicts its turn of the batches."""

    def __init__(self, args: Namespace, world: World, loaders: list[Loader]) -> None:
        if args.device_ids and (world.size > 1 or not set(args.device_ids) <= set(get_cuda_device_ids())):
            raise UserError(f"--device_ids is for one process, and the visible GPUs are {get_cuda_device_ids()}.")
        if args.attack is not None and len(loaders) > 1:
            raise UserError("--attack takes one --model_path, not an ensemble.")
        self.world = world
        batch_size = loaders[0].setting("val_batch_size")
        self.batch_size = batch_size * max(1, len(args.device_ids))
        self.pipelines: list[Any] = [Pipeline(load_network(loader), precision=args.precision) for loader in loaders]
        self.parameters = sum(count_parameters(pipeline) for pipeline in self.pipelines)
        self.attack = None
        if args.attack is not None:
            spec = loaders[0].spec
            attack = Attack(self.pipelines[0], spec.obs_len, args.attack, batch_size, args.seed, spec.step_s)
            self.attack = wrap_attack_multi_gpu(attack, args.device_ids)
        self.pipelines = [wrap_pipeline_multi_gpu(pipeline, args.device_ids) for pipeline in self.pipelines]
        self._timings: list[tuple[float, int]] = []

    def run(self, batches: Batches, split: Split, workers: int) -> Iterator[Item]:
        """Rank 0 receives every rank's scenes."""
        for own in self._forecasts(batches, split, workers):
            for of_rank in self.world.collect(own):
                yield from _with_truths(of_rank, split)

    def rounds(self, batches: Batches, split: Split, workers: int) -> Iterator[Iterator[Item]]:
        """This rank's own scenes, a batch at a time."""
        return (_with_truths(own, split) for own in self._forecasts(batches, split, workers))

    def _forecasts(self, batches: Batches, split: Split, workers: int) -> Iterator[list[dict[str, Forecast]]]:
        """All ranks go round the same number of times, with or without a batch."""
        world = self.world
        shares = batches.in_order(self.batch_size, world)
        with batches.stream(shares, world.device, workers) as stream:
            for _, (batch,) in stream:
                yield by_scene(to_device(self._predict(batch), "cpu"), split.spec.modes)
        if len(shares) < math.ceil(len(batches) / (self.batch_size * world.size)):
            yield []

    @torch.no_grad()
    def _predict(self, batch: Batch) -> dict[str, list[Rows]]:
        started = time.perf_counter()
        rows = {MAIN: [require_finite(pipeline(batch)) for pipeline in self.pipelines]}  # which waits for the device
        self._timings.append((time.perf_counter() - started, len(batch)))
        if self.attack:
            disturbed = {"attack": self.attack.worst(batch), "noise": self.attack.noise(batch)}
            rows |= {label: [require_finite(self.pipelines[0](changed))] for label, changed in disturbed.items()}
        return rows

    def facts(self) -> dict[str, Any]:
        """The latency runs from a batch on the device to its forecasts, and leaves out the first batch's warm-up."""
        seconds, scenes = map(sum, zip(*(self._timings[1:] or self._timings), strict=True))
        return {"parameters": self.parameters, "latency_ms": 1e3 * seconds / scenes, "batch_size": self.batch_size}
