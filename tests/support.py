import json
import os
import re
import socket
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import eval as eval_script
from data.augment import mirror
from data.collate import batch_of
from data.readers.eth_ucy import STANDARD_ROWS
from data.spec import SPECS, Spec
from data.stack import Stack
from data.store import format as record
from evaluation.submission import submission_type
from loader import Loader, Predictor

ROOT = Path(__file__).resolve().parents[1]
USER = ROOT / "tests" / "user"
_TINY_ROUTECAST = [f"net.{key}" for key in ("d_embed=32", "d_neighbour=8", "n_layer=1", "n_agents=4", "n_hops=2")]
_TINY_EMP = ["net.dim=16", "net.num_heads=2", "net.encoder_depth=2"]
TINY = {
    "routecast": _TINY_ROUTECAST,
    "routecast_joint": [*_TINY_ROUTECAST, "net.d_world=16"],
    "flow": [*_TINY_ROUTECAST, "net.d_flow=16", "net.n_flow_layers=1", "net.n_euler_steps=2"],
    "lanecast": [f"net.{key}" for key in ("d_embed=32", "d_token=16", "n_lanes=12", "n_propose=1", "n_refine=1")],
    "simpl": [f"net.{key}=16" for key in ("d_actor", "d_lane", "d_rpe", "d_embed")] + ["net.n_scene_layer=3"],
    "qcnet": [f"net.{key}" for key in ("hidden_dim=16", "num_heads=2", "head_dim=4", "num_freq_bands=4")]
    + ["net.num_dec_layers=1", "net.pl2a_radius=25", "net.time_span=3", "net.num_t2m_steps=6"],
    "emp_m": _TINY_EMP,
    "emp_d": _TINY_EMP,
    "hivt_64": ["net.embed_dim=16", "net.num_heads=2", "net.num_temporal_layers=2", "net.num_global_layers=1"],
    "constant_velocity": [],
}
ONLY_DATA_SET = {"qcnet": "av2", "emp_m": "av2", "emp_d": "av2", "hivt_64": "av1"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXPORTS_ANY_MODEL = not torch.__version__.startswith("2.6.")  # its exporter fails on Routecast, and with `lenses`
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def changed(change, scene, *amounts):
    """Apply one of the functions that change a stack to a single scene."""
    amounts = [one if isinstance(one, Spec) else np.array([one]) for one in amounts]
    return change(Stack.of([scene]), *amounts)[0]


def mirrored(scene):
    return changed(mirror, scene, True)


def config_of(model, data_ver):
    if model == "flow" and data_ver != "eth_ucy":
        return str(USER / f"flow_{data_ver}_cfg.py")
    return f"config.routecast_{data_ver}_joint_cfg" if model == "routecast_joint" else f"config.{model}_{data_ver}_cfg"


def loader_for(model, data_ver="av1", *settings, features_dir=None, mode="train", device="cpu"):
    args = Namespace(adv_cfg_path=config_of(model, data_ver), features_dir=features_dir, mode=mode, data_aug=False)
    args.set = [*TINY[model], *settings]
    torch.manual_seed(0)
    return Loader(args, device, verbose=False)


def predictor_for(model, data_ver):
    return Predictor(with_fixed_noise(loader_for(model, data_ver).get_model()), SPECS[data_ver].horizon)


def with_fixed_noise(net):
    """Give a sampler the same noise for every target in every call, so that its forecasts can be compared."""
    if hasattr(net, "noise"):
        noise = net.noise(1, 64)
        net.noise = lambda targets, samples: noise[:, :samples].expand(targets, -1, -1, -1).to(net.device)
    return net


def write_pedestrians(folder):
    """Eight made-up files with the names and the layout of ETH/UCY's. One person walks on alone, and then a pair."""
    folder.mkdir(exist_ok=True)
    for seed, name in enumerate(STANDARD_ROWS):
        random, rows = np.random.default_rng(seed), []
        visits = [(0, 21), (0, 22), (5, 15), *((start, start + 9) for start in range(30, 100, 9)), (93, 113), (93, 113)]
        for person, (first, stop) in enumerate(visits, 1):
            path = random.normal(0, 3, 2) + (random.normal(0, 0.3, 2) + random.normal(0, 0.05, (120, 2))).cumsum(0)
            rows += [(780 + 10 * step, person, *path[step].round(2)) for step in range(first, stop)]
        (folder / f"{name}.txt").write_text("".join("\t".join(map(str, row)) + "\n" for row in sorted(rows)))
    return folder


def write_drone_videos(folder, rows):
    """Made-up files with the names and the layout of Stanford Drone's. Each video has the same rows."""
    scales = {"train/bookstore_0": 0.03, "train/gates_1": 0.03, "test/coupa_0": 0.04, "test/quad_0": 0.05}
    table = "File\tVersion\tRatio\n"
    for name, scale in scales.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
        table += f"{Path(name).name}.jpg\tA\t{scale}\n{Path(name).name}.jpg\tB\t0.09\n"
    (folder / "H_SDD.txt").write_text(table)
    return folder


def moved(scene, angle, shift):
    """The scene after a rigid motion of the city, measured from an origin that is no longer the focal agent's."""
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    tracks = replace(scene.tracks, xy=(scene.tracks.xy @ turn).astype(np.float32))
    if tracks.heading is not None:
        velocity = (tracks.velocity @ turn).astype(np.float32)
        tracks = replace(tracks, heading=(tracks.heading + np.float32(angle)) * tracks.valid, velocity=velocity)
    lanes = replace(scene.lanes, xy=(scene.lanes.xy @ turn).astype(np.float32))
    road_map = scene.map
    if road_map is not None:
        xyz = np.column_stack([road_map.lines.xyz[:, :2] @ turn + shift, road_map.lines.xyz[:, 2]])
        road_map = replace(road_map, lines=replace(road_map.lines, xyz=xyz))
        tracks = replace(tracks, xy_remainder=(tracks.xy_remainder @ turn).astype(np.float32))
    return replace(scene, origin=scene.origin @ turn + shift, tracks=tracks, lanes=lanes, map=road_map), turn


def assert_same_scene(a, b, atol=0.0):
    ours, theirs = (record.encode(replace(scene, city_pieces=None)) for scene in (a, b))
    assert ours["track_ids"] == theirs["track_ids"]
    for name in record.ARRAYS:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, err_msg=name)


def assert_pieces_lie_on_their_elements(scene):
    """Each piece has its element's flags, and lies within the box around its lines."""
    batch, lines = batch_of([scene]), scene.map.lines
    assert torch.equal(batch.by_piece(batch.map.element_flags), batch.lane_flags) and len(scene.lanes.xy)
    for piece, element in zip(scene.lanes.xy + scene.origin, scene.lanes.element, strict=True):
        points = np.concatenate([lines.points(line)[:, :2] for line in np.flatnonzero(lines.element == element)])
        assert (piece > points.min(0) - 0.01).all() and (piece < points.max(0) + 0.01).all()


def evaluate(folder, *flags):
    """Run eval.py in this process; returns metrics.json, if it wrote one."""
    eval_script.main(["--output_dir", str(folder), "--device", "cpu", "--no_pbar", *map(str, flags)])
    return read_json(folder / "metrics.json") if (folder / "metrics.json").exists() else None


def without_nll(metrics):
    """What a file of a model's predictions scores too."""
    return {name: value for name, value in metrics.items() if name != "nll"}


def read_json(path):
    return json.loads(path.read_text())


def history(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(script, *flags, processes=1, launcher=(), env=None, gpus=False):
    """A script in a process of its own, which sees no GPU unless `gpus`."""
    if processes > 1 or launcher:
        address = ("--master_addr", "127.0.0.1", "--master_port", free_port())
        launcher = ("-m", "torch.distributed.run", "--nproc_per_node", processes, *address, *launcher)
    command = [sys.executable, *map(str, [*launcher, ROOT / script, *flags])]
    quick = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}  # the processes then compile our source once
    environment = os.environ | quick | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}) | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen(command, env=environment, **options)


def finish(process, status=0):
    """Its output, once it has ended with this status; None accepts any failure."""
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.terminate()
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.stdout.read()
        time.sleep(0.005)


def official_av2(module):
    """A module of Argoverse 2's own package. The test is skipped without it."""
    return pytest.importorskip(f"av2.{module}")


def write_submission(path, data_ver, scene_ids):
    spec = SPECS[data_ver]
    return submission_type(spec)(spec, scene_ids).written_to(path)


def public_names():
    """Each module and name in the manual's table of public names."""
    section = (ROOT / "docs" / "library.md").read_text().partition("## Public names")[2].partition("\n## ")[0]
    rows = [re.findall(r"`([\w.]+)`", line) for line in section.splitlines() if line.startswith("| `")]
    assert len(rows) > 20
    return [(module, name) for module, *names in rows for name in names]
