"""Benchmarks of preprocessing, loading, scoring and scale, mostly against parsing the raw files."""

import contextlib
import io
import itertools
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

import eval as eval_script
from benchmarks.models import Contestant, some_scenes
from benchmarks.timing import Corpus, Timer, show, spread
from data.dataset import SceneDataset
from data.readers.waymo import WaymoSplit
from data.readers.waymo_format import FIELDS, Field, Scenario, check_of, declare, read_record, record_starts
from data.recordings import Recording
from data.recordings.sensor_logs import logs_in
from data.spec import WAYMO
from data.store import MANIFEST, Store
from data.store.writer import write_store
from evaluation.evaluator import TrajPredictionEvaluator
from evaluation.forecast import Forecast
from evaluation.scores import MAIN, BatchForecasts
from evaluation.split import Split
from loader import Loader, Predictor
from utils.classes import ROOT
from utils.distributed import Ranks
from utils.errors import UserError

SIMPL_KB = {"av1": 56, "av2": 136}  # a real scene, in its authors' format


def parse(corpus: Corpus) -> None:
    """Parse the raw files and do nothing else. It is the yardstick of most rows."""
    for path in (corpus.raw.folder / item for item in corpus.raw.items):
        if corpus.raw.data_ver == "av1":
            pd.read_csv(path)
        else:
            pd.read_parquet(path, use_threads=False)
            json.loads(next(path.parent.glob("log_map_archive_*.json")).read_bytes())


def preprocess(corpus: Corpus) -> None:
    """Write the corpus's store again, to the last synced file. The city maps are already cached."""
    with tempfile.TemporaryDirectory() as folder:
        write_store(corpus.raw, Path(folder), skip_bad=True)


def load(dataset: SceneDataset, order: list[int]) -> None:
    for start in range(0, len(order), 32):
        dataset.collate_fn(dataset.samples(dataset.store.read(order[start : start + 32])))


def loading(corpora: dict[str, Corpus], timer: Timer) -> None:
    """Compare preprocessing and loading with parsing, and show the store's size."""
    for name, corpus in corpora.items():
        scenes, folder = len(corpus.store), corpus.store.folder
        order = np.random.default_rng(0).permutation(scenes).tolist()
        ours = {
            "preprocessing": partial(preprocess, corpus),
            "load and collate": partial(load, SceneDataset(str(folder)), order),
            "with the whole map": partial(load, SceneDataset(str(folder), whole_map=True), order),
        }
        timer.compare(f"{name}, against parsing:", partial(parse, corpus), ours, scenes, cost=True)
        own_kb = size_kb(folder, "*shard-*") / scenes
        detail = f"{own_kb:.1f} KB a scene, of which the whole map {size_kb(folder, 'details-shard-*') / scenes:.1f}"
        if cities_kb := size_kb(folder, "*city-*"):
            detail += f"; {cities_kb:,.0f} KB of city maps once"
        show(f"{name} store size", f"{own_kb / SIMPL_KB[name]:.2f} x SIMPL's", detail)


def size_kb(folder: Path, pattern: str) -> float:
    return sum(path.stat().st_size for path in folder.glob(pattern)) / 1e3


# --- Training, beside another checkout of this project ---


_FED_SCENES, _FED_EPOCHS = 2048, 8
_TINY_ROUTECAST = "net.n_routes=0 net.n_agents=1 net.n_layer=0 net.d_embed=8 net.d_neighbour=8"
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_TRAIN = "import os, sys, train; train.main(sys.argv[1:]); print('children:', sum(os.times()[2:4]))"


def feeding(corpora: dict[str, Corpus], timer: Timer, other: Path) -> None:
    """Compare a data worker's CPU time, and an epoch on one core, with those of another checkout's train.py."""
    for name, corpus in corpora.items():
        with tempfile.TemporaryDirectory() as scratch:
            for split, count in (("train", _FED_SCENES), ("val", 2)):
                items = list(itertools.islice(itertools.cycle(corpus.raw.items), count))
                write_store(replace(corpus.raw, items=items), Path(scratch, split), skip_bad=True)
            turns = [[_feeding_s(root, name, scratch) for root in (other, ROOT)] for _ in range(timer.repeats)]
        rows = ("a worker's CPU time, large Routecast", "an epoch on one core, small Routecast")
        for label, (theirs, ours) in zip(rows, np.transpose(turns) * 1e3 / _FED_SCENES, strict=True):
            detail = f"{np.median(ours):.2f} against {np.median(theirs):.2f} ms a scene"
            show(f"{name} {label}", f"{spread(theirs / ours)} x faster", detail)


def _feeding_s(root: Path, data_ver: str, features_dir: str) -> tuple[float, float]:
    """Return a worker's CPU seconds for an epoch, with a network too small to matter, and a whole epoch's seconds."""

    def train(config: str, flags: str, *before: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            command = [*before, sys.executable, "-c", _TRAIN, "--features_dir", features_dir, "--output_dir", folder]
            flags = f"--adv_cfg_path config.routecast_{config}_cfg --device cpu --no_pbar --val_interval 99 {flags}"
            return subprocess.check_output(command + flags.split(), cwd=root, text=True, env=os.environ | _ONE_THREAD)

    flags = f"--workers 1 --train_batch_size 128 --train_epochs {_FED_EPOCHS} --set {_TINY_ROUTECAST}"
    (worker_s,) = re.findall(r"children: (\S+)", train(f"{data_ver}_large", flags))
    log = train(data_ver, "--workers 0 --train_epochs 3", "taskset", "-c", "0")
    _, *epochs_s = re.findall(r"epoch \S+: (\S+) s", log)
    return float(worker_s) / _FED_EPOCHS, float(np.mean(list(map(float, epochs_s))))


# --- Scoring and writing forecasts ---


_BATCH_SIZE = 32
_RANKS = (1, 2, 8)
_DISTINCT_SCENES = 24
_SCORED_SCENES = 3 * _BATCH_SIZE * max(_RANKS)


class _Job(NamedTuple):
    store_folder: Path
    forecasts: dict[str, list[Forecast]]  # by the value of --agents
    repeats: int
    world_size: int
    meeting_file: Path


def scoring(corpora: dict[str, Corpus], timer: Timer) -> None:
    """Show what scoring and writing a scene costs rank 0, the busiest rank of eval.py.

    The ranks are real processes. The time is rank 0's CPU time, so they need not have a core each.
    """
    for name, corpus in corpora.items():
        scenes = some_scenes(corpus, min(_DISTINCT_SCENES, len(corpus.store)))
        predictor = Predictor(Contestant("routecast", name, torch.device("cpu")).net, corpus.store.spec.horizon)
        copies = _SCORED_SCENES // len(scenes)
        forecasts = {agents: predictor.predict(scenes, agents) * copies for agents in ("focal", "scored")}
        for size in _RANKS:
            with tempfile.TemporaryDirectory() as scratch:
                job = _Job(corpus.store.folder, forecasts, timer.repeats, size, Path(scratch) / "meeting")
                others = start_processes(_other_rank, (job,), nprocs=size - 1, join=False, daemon=True)
                with _joined(job, rank=0) as ranks:
                    for agents in forecasts:
                        _show_row(f"{name} scoring and writing, {agents}, {size} ranks", corpus, job, agents, ranks)
                while others and not others.join():
                    pass


def _show_row(label: str, corpus: Corpus, job: _Job, agents: str, ranks: Ranks) -> None:
    turns = []
    for _ in range(job.repeats):
        started = time.process_time()
        parse(corpus)
        parsing_s = (time.process_time() - started) / len(corpus.raw.items)
        turns.append((parsing_s, _score_and_write(job, agents, ranks)))
    parsing_ms, own_ms = 1e3 * np.array(turns).T
    figure = f"{spread(own_ms / parsing_ms, digits=3)} x parsing"
    show(label, figure, f"{np.median(own_ms):.2f} ms a scene")


def _other_rank(index: int, job: _Job) -> None:
    with _joined(job, rank=1 + index) as ranks:
        for agents in job.forecasts:
            for _ in range(job.repeats):
                _score_and_write(job, agents, ranks)


@contextlib.contextmanager
def _joined(job: _Job, rank: int) -> Iterator[Ranks]:
    dist.init_process_group("gloo", job.meeting_file.as_uri(), rank=rank, world_size=job.world_size)
    yield Ranks(torch.device("cpu"), rank, job.world_size)
    dist.barrier()
    dist.destroy_process_group()


def _score_and_write(job: _Job, agents: str, ranks: Ranks) -> float:
    """Return this rank's CPU seconds for each scene of the whole job."""
    split, forecasts = Split(Store(job.store_folder), None, agents), job.forecasts[agents]
    starts = range(0, len(forecasts), _BATCH_SIZE * ranks.size)
    batches = [forecasts[start + ranks.rank * _BATCH_SIZE :][:_BATCH_SIZE] for start in starts]

    def predict(batch: list[Forecast]) -> BatchForecasts:
        return BatchForecasts([(split.truth(one.scene_id), {MAIN: one}) for one in batch])

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = eval_script.build_parser().parse_args(["--no_pbar", "--mode", "val", "--output_dir", folder])
        started = time.process_time()
        eval_script.score_and_write(args, ranks, split, TrajPredictionEvaluator({}), predict, batches, dict)
        return (time.process_time() - started) / len(forecasts)


# --- Waymo ---


SHORT, LONG = 64, 640  # scenarios in a shard
_SHARD = "validation.tfrecord"


def whole_scenario_type() -> Any:
    """Declare `Scenario` as Waymo's classes do, with each state and each point as a message of its own."""

    def as_waymo_has_it(message: str, field: Field) -> Field:
        if message in ("States", "Points"):
            return field._replace(repeated=False)
        if field.type == "bytes":
            return field._replace(type="States" if field.name == "states" else "Points")
        return field

    declared = {name: [as_waymo_has_it(name, field) for field in fields] for name, fields in FIELDS.items()}
    return declare(declared)["Scenario"]


def write_shard(folder: Path, contents: list[bytes], count: int) -> None:
    """Write `count` scenarios, repeated under new ids. Of a field that is given twice, the last counts."""
    folder.mkdir()
    with (folder / _SHARD).open("wb") as file:
        for number, content in zip(range(count), itertools.cycle(contents)):
            renamed = content + Scenario(id=str(number)).SerializeToString()
            for part in (struct.pack("<Q", len(renamed)), renamed):
                file.write(part + struct.pack("<I", check_of(part)))


def _parse_waymo(scenario_type: Any, contents: list[bytes]) -> None:
    for content in itertools.islice(itertools.cycle(contents), SHORT):
        scenario_type.FromString(content)


def _preprocess_waymo(folder: Path) -> None:
    """Write a store of the shard, checksums and the last synced file included."""
    with tempfile.TemporaryDirectory() as features:
        write_store(WaymoSplit(WAYMO, folder, [_SHARD]), Path(features))


def waymo(folder: Path, timer: Timer) -> None:
    """Compare preprocessing with parsing the records, and show the store's size and the memory of a longer shard."""
    records = ((path, start) for path in sorted(folder.glob("*.tfrecord*")) for start in record_starts(path))
    contents = [read_record(*record) for record in itertools.islice(records, SHORT)]
    if not contents:
        raise UserError(f"--waymo_dir {folder} holds no .tfrecord files. Give one split's own folder.")
    with tempfile.TemporaryDirectory() as scratch:
        peaks_mb = []
        for count in (SHORT, LONG):
            raw = Path(scratch, str(count))
            write_shard(raw, contents, count)
            _, peak_mb = measure("preprocess.py", "--data_dir", raw, "--save_dir", f"{raw}-features", "--workers", 1)
            peaks_mb.append(peak_mb)

        raw = Path(scratch, str(SHORT))
        bare_parse = partial(_parse_waymo, whole_scenario_type(), contents)
        timer.compare(
            "waymo, against parsing:", bare_parse, {"preprocessing": partial(_preprocess_waymo, raw)}, SHORT, True
        )
        raw_kb, own_kb = size_kb(raw, _SHARD) / SHORT, size_kb(Path(f"{raw}-features", "val"), "*") / SHORT
        show("waymo store size", f"{own_kb / raw_kb:.2f} x the raw files", f"{own_kb:.0f} against {raw_kb:.0f} KB")
        short_mb, long_mb = peaks_mb
        detail = f"{short_mb:.0f} to {long_mb:.0f} MB"
        show("waymo, a shard 10 x as long", f"{long_mb / short_mb:.2f} x memory", detail)


# --- Forecasting along recordings ---


def frame_times_s(predictor: Predictor, recording: Recording) -> tuple[list[float], list[int]]:
    """Return the seconds that each frame's scene and forecasts take, and each frame's number of agents."""
    times_s, agents = [], []
    frames = predictor.predict_along(recording)
    started = time.perf_counter()
    for _, forecast in frames:
        times_s.append(time.perf_counter() - started)
        agents.append(len(forecast.track_ids))
        started = time.perf_counter()
    return times_s, agents


def recordings(folder: Path, timer: Timer, device: torch.device) -> None:
    """Compare the time of Routecast along sensor logs with the time that a frame lasts."""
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


# --- The scripts at 4,000 and 40,000 scenes ---


SMALL, LARGE, OPENED = 4_000, 40_000, 200_000
_TINY = "net.d_embed=16 net.d_token=8 net.d_hidden=8 net.n_lanes=4 net.n_agents=2 net.n_propose=1 net.n_refine=0"


def private_mb(pid: int) -> float:
    """Return the most anonymous memory of this process or any below it. Mapped shards do not count."""
    sizes = [0.0]
    with suppress(OSError):
        sizes += [int(kb) / 1024 for kb in re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())]
        sizes += [private_mb(int(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return max(sizes)


def measure(script: str, *flags: object) -> tuple[float, float]:
    """Run a script, and return its seconds and the private megabytes of its largest process."""
    started, peak_mb = time.perf_counter(), 0.0
    with subprocess.Popen(
        [sys.executable, ROOT / script, *map(str, flags), "--no_pbar"], stdout=subprocess.DEVNULL
    ) as job:
        while job.poll() is None:
            peak_mb = max(peak_mb, private_mb(job.pid))
            time.sleep(0.05)
    if job.returncode:
        raise UserError(f"{script} failed; its message is above.")
    return time.perf_counter() - started, peak_mb


def link_copies(corpus: Corpus, folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    for i in range(count):
        (folder / f"{i}.csv").symlink_to((corpus.raw.folder / corpus.raw.items[i % len(corpus.raw.items)]).resolve())


def run_scripts(corpus: Corpus, folder: Path, count: int, device: str) -> dict[str, tuple[float, float]]:
    link_copies(corpus, folder / "raw", count)
    reading = ("--data_dir", folder / "raw", "--mode", "train", "--map_dir", corpus.raw.map_dir, "--save_dir")
    common = ("--features_dir", folder, "--workers", 1, "--device", device)
    training = ("--adv_cfg_path", "config.lanecast_av1_cfg", "--train_epochs", 1, "--set", *_TINY.split())
    (folder / "val").symlink_to(corpus.store.folder)
    return {
        "preprocess, 1 worker": measure("preprocess.py", *reading, folder / "again", "--workers", 1),
        "preprocess, 2 workers": measure("preprocess.py", *reading, folder, "--workers", 2),
        "train an epoch": measure("train.py", *common, *training, "--output_dir", folder / "scale"),
        "evaluate": measure(
            "eval.py",
            *common,
            *("--mode", "train", "--allow_seen"),
            "--model_path",
            folder / "scale/last.tar",
            "--output_dir",
            folder / "eval",
        ),
    }


def open_large_store(store: Path, folder: Path) -> None:
    manifest, shards = json.loads((store / MANIFEST).read_bytes()), []
    folder.mkdir()
    for copy in range(OPENED // LARGE):
        shards += [shard | {"file": f"{copy}-{shard['file']}"} for shard in manifest["shards"]]
        for shard in manifest["shards"]:
            os.link(store / shard["file"], folder / f"{copy}-{shard['file']}")
    for city in manifest["cities"].values():
        os.link(store / city["file"], folder / city["file"])
    (folder / MANIFEST).write_text(json.dumps(manifest | {"shards": shards}))
    started = time.perf_counter()
    large = Store(folder)
    large.column("tokens"), large[len(large) - 1]
    show(
        f"open {len(large):,} scenes",
        f"{time.perf_counter() - started:.2f} s",
        "with every scene's size, and one scene",
    )


def scale(corpora: dict[str, Corpus], device: str) -> None:
    """Show how the scripts' time and memory grow with ten times the scenes.

    The scenes are links to one corpus's raw files. The network is tiny, so that the machinery around it is what shows.
    Memory is read from /proc, so this needs Linux.
    """
    if "av1" not in corpora:
        raise UserError("the scale rows need Argoverse 1 files, real or synthetic.")
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (run_scripts(corpora["av1"], Path(scratch, str(n)), n, device) for n in (SMALL, LARGE))
        for name in small:
            (small_s, small_mb), (large_s, large_mb) = small[name], large[name]
            figure = f"{large_s / small_s:.1f} x time, {large_mb / small_mb:.2f} x memory"
            show(
                f"10 x the scenes: {name}",
                figure,
                f"{small_s:.0f} to {large_s:.0f} s, {small_mb:.0f} to {large_mb:.0f} MB",
            )
        show(
            "two preprocessing workers",
            f"{large['preprocess, 1 worker'][0] / large['preprocess, 2 workers'][0]:.2f} x faster",
        )
        open_large_store(Path(scratch, str(LARGE), "train"), Path(scratch, "opened"))
