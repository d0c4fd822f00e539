import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.models import count_operators
from data.collate import batch_of
from data.scene import Scene
from data.store import Store
from data.synthetic import Synthetic
from loader.config import Config
from models.base import with_future
from tests.support import (
    ONLY_DATA_SET,
    ROOT,
    TINY,
    finish,
    loader_for,
    moved,
    needs_cuda,
    predictor_for,
    start,
    with_fixed_noise,
)
from utils.devices import chosen_kernels
from utils.tensors import to_device

CASES = [
    (model, data_ver) for model in TINY for data_ver in ("av1", "av2") if ONLY_DATA_SET.get(model, data_ver) == data_ver
]
every_model = pytest.mark.parametrize(("model", "data_ver"), CASES)


def test_every_shipped_network_is_held_to_these_tests():
    shipped = {Config.load(f"config.{path.stem}")["net"]["network"] for path in ROOT.glob("config/*_cfg.py")}
    assert shipped == {loader_for(*case).config["net"]["network"] for case in CASES}


@every_model
def test_predictions_move_with_the_scene(any_features, model, data_ver):
    predictor = predictor_for(model, data_ver)
    store = Store(any_features / data_ver / "val", whole_map=predictor.net.whole_map)
    # The published models round in the city frame, which only a quarter turn about its origin leaves as it is.
    angle, shift = (np.pi / 2, np.zeros(2)) if model in ONLY_DATA_SET else (2.1, np.array([-7000.0, 300.0]))
    if model == "qcnet":
        read_angles_periodically(predictor.net)
    for scene in (store[i] for i in range(6)):
        elsewhere, turn = moved(scene, angle, shift)
        here, there = predictor(scene), predictor(elsewhere)
        np.testing.assert_allclose(there.xy, here.xy @ turn + shift, rtol=0, atol=5e-3)
        np.testing.assert_allclose(there.prob, here.prob, atol=1e-3)


@torch.no_grad()
def read_angles_periodically(qcnet):
    """With these weights, an edge's angle of +π means the same as -π. Which of the two it is depends on rounding."""
    for name, embedding in qcnet.named_modules():
        for angle in (1, 2) if name.rpartition(".")[2].startswith("r_") else ():
            embedding.freqs.weight[angle] = torch.arange(4) / (2 * np.pi)
            embedding.mlps[angle][0].weight[:, -1] = 0


@every_model
def test_other_scenes_in_the_batch_change_nothing(any_features, model, data_ver):
    predictor = predictor_for(model, data_ver)
    store = Store(any_features / data_ver / "val", whole_map=predictor.net.whole_map)
    scenes = [store[i] for i in range(4)]
    for scene, together in zip(scenes, predictor.predict_batch(scenes), strict=True):
        np.testing.assert_allclose(predictor(scene).xy, together.xy, rtol=0, atol=1e-3)


def odd_scenes(raw, folder, with_centre_lines):
    table = pd.read_parquet(raw / "av2" / "val" / "2" / "scenario_2.parquet")
    lanes = json.loads((raw / "av2" / "val" / "2" / "log_map_archive_2.json").read_text())["lane_segments"]
    focal, lane = table.track_id == table.focal_track_id, lanes["0"]
    stub = {side: lane[side][:2] for side in ("left_lane_boundary", "right_lane_boundary")} | {"successors": [999]}
    dot = {side: lane[side][:1] * 2 for side in ("left_lane_boundary", "right_lane_boundary")}
    if with_centre_lines:
        for one in (*lanes.values(), stub, dot):
            one["centerline"] = one["left_lane_boundary"]
    at_rest = table[focal].assign(position_x=5.0, position_y=5.0, velocity_x=0.0, velocity_y=0.0)
    for tracks, segments in [
        (table[~focal | (table.timestep >= 49)], lanes),
        (table[~focal | (table.timestep < 30) | (table.timestep > 60)], lanes),
        (at_rest, {}),
        (at_rest[at_rest.timestep >= 49], {}),
        (at_rest, {"0": dot}),
        (table.assign(object_type="hovercraft", object_category=focal * 3), {"0": stub, "1": dot}),
    ]:
        tracks.to_parquet(folder / "scenario_2.parquet")
        (folder / "log_map_archive_2.json").write_text(json.dumps({"lane_segments": segments}))
        yield Scene.from_path(folder)


@every_model
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.filterwarnings("ignore:the object types .hovercraft.")
def test_odd_scenes_give_finite_forecasts_and_gradients(raw, tmp_path, model, data_ver, device):
    loader = loader_for(model, data_ver, device=device)
    net, loss_fn = loader.get_model(), loader.get_loss_fn()
    for scene in odd_scenes(raw, tmp_path, with_centre_lines=model == "hivt_64"):
        road_map, scene = scene.map, scene.without_map()
        if data_ver == "av1":
            cut = {name: getattr(scene.tracks, name)[:, 30:80] for name in ("xy", "valid")}
            scene = replace(scene, data_ver="av1", tracks=replace(scene.tracks, **cut, heading=None, velocity=None))
        batch = batch_of([replace(scene, map=road_map) if net.whole_map else scene])
        out = net(net.pre_process(batch))
        post = net.post_process(out)
        assert post["agent_traj"].isfinite().all() and torch.allclose(post["agent_prob"].sum(1).cpu(), torch.ones(1))
        if model != "constant_velocity":
            trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
            out = net(net.pre_process(batch), *with_future(net, batch))
            gradients = torch.autograd.grad(loss_fn(out, batch)["loss"], trained)
            assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(
    ("model", "settings"),
    [("routecast", []), ("routecast_joint", []), ("flow", []), ("lanecast", []), ("simpl", ["net.chunk_pairs=0"])],
)
def test_a_step_on_the_gpu_path_has_no_loop_over_scenes_and_reads_no_value(model, settings):
    loader, source = loader_for(model, "av1", *settings), Synthetic(12)
    scenes = [source.read(item) for item in source.items]
    few, many = (count_operators(loader, batch_of(scenes[:count])) for count in (3, 12))
    assert few.calls == many.calls > 100 and not many.host_waits


@needs_cuda
@every_model
@chosen_kernels()
def test_cuda_agrees_with_the_cpu(model, data_ver):
    net, batch = loader_for(model, data_ver).get_model().eval(), batch_of([Synthetic(1, data_ver=data_ver).read("1")])
    on_cpu = net.post_process(with_fixed_noise(net)(net.pre_process(batch)))
    on_gpu = net.cuda().post_process(net(net.pre_process(batch)))
    torch.testing.assert_close(to_device(on_gpu, "cpu"), on_cpu, rtol=0, atol=5e-3)


@pytest.mark.slow
def test_at_the_limits_of_a_scene_each_model_finishes_or_names_it_within_4_gib():
    models = ["constant_velocity_av2", "lanecast_av2", "routecast_av2"]
    refusing = ["simpl_av2", "qcnet_av2", "emp_m_av2", "hivt_64_av1"]
    output = finish(start("tests/user/largest_scene.py", "av2", *models, *refusing))
    assert all(f"{model}: 2000 agents" in output for model in models)
    assert all(f"{model}: scene largest has" in output for model in refusing)
