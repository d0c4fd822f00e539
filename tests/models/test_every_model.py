import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.operators import count_operators
from data.collate import batch_of
from data.scene import Scene
from data.store import Store
from data.synthetic.source import Synthetic
from tests.support import finish, loader_for, moved, needs_cuda, predictor_for, start
from utils.devices import without_tf32
from utils.tensors import to_device

every_model = pytest.mark.parametrize(
    "model", ["routecast", "routecast_joint", "lanecast", "simpl", "constant_velocity"]
)
both_data_sets = pytest.mark.parametrize("data_ver", ["av1", "av2"])


@every_model
@both_data_sets
def test_predictions_move_with_the_scene(any_features, model, data_ver):
    predictor, store = predictor_for(model, data_ver), Store(any_features / data_ver / "val")
    for scene in (store[i] for i in range(6)):
        elsewhere, turn = moved(scene, 2.1, np.array([-7000.0, 300.0]))
        here, there = predictor(scene), predictor(elsewhere)
        np.testing.assert_allclose(there.xy, here.xy @ turn + [-7000, 300], rtol=0, atol=5e-3)
        np.testing.assert_allclose(there.prob, here.prob, atol=1e-3)


@every_model
@both_data_sets
def test_other_scenes_in_the_batch_change_nothing(any_features, model, data_ver):
    predictor, store = predictor_for(model, data_ver), Store(any_features / data_ver / "val")
    scenes = [store[i] for i in range(4)]
    for scene, together in zip(scenes, predictor.predict_batch(scenes), strict=True):
        np.testing.assert_allclose(predictor(scene).xy, together.xy, rtol=0, atol=1e-3)


@every_model
def test_future_rows_change_no_prediction(raw, tmp_path, model):
    shutil.copytree(raw / "av2" / "val" / "2", tmp_path, dirs_exist_ok=True)
    csv, table = pd.read_csv(raw / "av1" / "val" / "data" / "2.csv"), pd.read_parquet(tmp_path / "scenario_2.parquet")
    cases = [
        ("av1", csv, csv.TIMESTAMP.rank(method="dense") > 20, "X", "2.csv", pd.DataFrame.to_csv),
        ("av2", table, table.timestep >= 50, "position_x", "scenario_2.parquet", pd.DataFrame.to_parquet),
    ]
    for data_ver, frame, future, column, name, save in cases:
        predictor, forecasts = predictor_for(model, data_ver), []
        for variant in (frame, frame[~future], frame.assign(**{column: frame[column] + 300 * future})):
            save(variant, tmp_path / name)
            forecasts.append(predictor(Scene.from_path(tmp_path / name, raw / "av1" / "map_files")))
        assert all(
            np.array_equal(f.xy, forecasts[0].xy) and np.array_equal(f.prob, forecasts[0].prob) for f in forecasts
        )


def odd_scenes(raw, folder):
    table = pd.read_parquet(raw / "av2" / "val" / "2" / "scenario_2.parquet")
    lanes = json.loads((raw / "av2" / "val" / "2" / "log_map_archive_2.json").read_text())["lane_segments"]
    focal, lane = table.track_id == table.focal_track_id, lanes["0"]
    stub = {side: lane[side][:2] for side in ("left_lane_boundary", "right_lane_boundary")} | {"successors": [999]}
    dot = {side: lane[side][:1] * 2 for side in ("left_lane_boundary", "right_lane_boundary")}
    at_rest = table[focal].assign(position_x=5.0, position_y=5.0, velocity_x=0.0, velocity_y=0.0)
    for tracks, segments in [
        (table[~focal | (table.timestep >= 49)], lanes),
        (table[~focal | (table.timestep < 30) | (table.timestep > 60)], lanes),
        (at_rest, {}),
        (at_rest, {"0": dot}),
        (table.assign(object_type="hovercraft", object_category=focal * 3), {"0": stub, "1": dot}),
    ]:
        tracks.to_parquet(folder / "scenario_2.parquet")
        (folder / "log_map_archive_2.json").write_text(json.dumps({"lane_segments": segments}))
        yield Scene.from_path(folder).without_map()


@every_model
@both_data_sets
@pytest.mark.filterwarnings("ignore:the object types .hovercraft.")
def test_odd_scenes_give_finite_forecasts_and_gradients(raw, tmp_path, model, data_ver):
    loader = loader_for(model, data_ver)
    net, loss_fn = loader.get_model(), loader.get_loss_fn()
    for scene in odd_scenes(raw, tmp_path):
        if data_ver == "av1":
            cut = {name: getattr(scene.tracks, name)[:, 29:79] for name in ("xy", "valid")} | {
                "heading": None,
                "velocity": None,
            }
            cut |= {name: np.roll(cut[name], -1, 1) for name in ("xy", "valid")}
            scene = replace(scene, data_ver="av1", tracks=replace(scene.tracks, **cut))
        batch = batch_of([scene])
        out = net(net.pre_process(batch))
        post = net.post_process(out)
        assert post["agent_traj"].isfinite().all() and torch.allclose(post["agent_prob"].sum(1), torch.ones(1))
        if model != "constant_velocity":
            gradients = torch.autograd.grad(loss_fn(out, batch)["loss"], list(net.parameters()))
            assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(
    ("model", "settings"),
    [("routecast", []), ("routecast_joint", []), ("lanecast", []), ("simpl", ["net.chunk_pairs=0"])],
)
def test_a_step_on_the_gpu_path_has_no_loop_over_scenes_and_reads_no_value(model, settings):
    loader, source = loader_for(model, "av1", *settings), Synthetic(12)
    scenes = [source.read(item) for item in source.items]
    few, many = (count_operators(loader, batch_of(scenes[:count])) for count in (3, 12))
    assert few.calls == many.calls > 100 and not many.host_waits


@needs_cuda
@every_model
@both_data_sets
@without_tf32()
def test_cuda_agrees_with_the_cpu(model, data_ver):
    net, batch = loader_for(model, data_ver).get_model().eval(), batch_of([Synthetic(1, data_ver=data_ver).read("1")])
    on_cpu = net.post_process(net(net.pre_process(batch)))
    on_gpu = net.cuda().post_process(net(net.pre_process(batch)))
    torch.testing.assert_close(to_device(on_gpu, "cpu"), on_cpu, rtol=0, atol=5e-3)


def test_at_the_limits_of_a_scene_each_model_finishes_or_names_it_within_4_gib():
    models = ["constant_velocity_av2", "lanecast_av2", "routecast_av2"]
    output = finish(start("tests/user/largest_scene.py", "av2", *models, "simpl_av2"))
    assert all(f"{model}: 2000 agents" in output for model in models)
    assert "simpl_av2: scene largest has" in output
