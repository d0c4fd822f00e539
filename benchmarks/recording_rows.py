"""Routecast along sensor logs, against the time that a frame lasts. A frame is its scene and every agent's forecast."""

import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import Timer, show
from data.recordings import Recording, logs_in
from loader import Loader, Predictor
from utils.errors import UserError


def frame_times_s(predictor: Predictor, recording: Recording) -> tuple[list[float], list[int]]:
    """And how many agents each frame has."""
    times_s, agents = [], []
    frames = predictor.predict_along(recording)
    started = time.perf_counter()
    for _, forecast in frames:
        times_s.append(time.perf_counter() - started)
        agents.append(len(forecast.track_ids))
        started = time.perf_counter()
    return times_s, agents


def run(folder: Path, timer: Timer, device: torch.device) -> None:
    logs = list(logs_in(folder)) if folder.is_dir() else []
    if not logs:
        raise UserError(f"--sensor_dir {folder} holds no Argoverse 2 sensor logs.")
    torch.manual_seed(0)
    loader = Loader(Namespace(adv_cfg_path="config.routecast_av2_cfg"), device, verbose=False)
    predictor = Predictor(loader.get_model(), loader.spec.horizon, device, loader)
    for log in logs:
        recording = Recording.from_path(log)
        runs = [frame_times_s(predictor, recording) for _ in range(timer.repeats)]
        times_s = np.array([times_s for times_s, _ in runs])  # [repeats, frames]
        share = np.median(times_s, 0) / loader.spec.step_s
        figure = f"{np.median(share):.2f} of a frame, at most {share.max():.2f}"
        late = np.count_nonzero(times_s > loader.spec.step_s)
        show(f"along {log.name}", figure, f"up to {max(runs[0][1])} agents; {late} of {times_s.size} frames were late")
