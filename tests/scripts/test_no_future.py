"""No forecast sees the future. Each data set is written twice here, with the same past and two different futures."""

import shutil
import sys
from argparse import Namespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch

import preprocess
import train
import visualize
from data.batch import blank_future
from data.readers.eth_ucy import STANDARD_ROWS
from data.recordings import Recording
from data.scene import Scene
from data.spec import ETH_UCY, WAYMO, Spec
from data.store import Store
from data.store.writer import write_store
from loader import Loader, Predictor
from loader.config import Config
from models.routecast.portable import onnx_inputs
from tests.made_up_nuscenes import NOW, write_download
from tests.made_up_recordings import drive, write_geojson
from tests.made_up_waymo import record, scenario
from tests.support import ROOT, TINY, USER, evaluate, history, with_fixed_noise, write_drone_videos
from utils.tensors import map_tensors

DRONES = Spec("drones", step_s=0.5, obs_len=4, pred_len=6, modes=3, agents="scored")
DATA_SETS = ["av1", "av2", "waymo", "eth_ucy", "sdd", "nuscenes", "recording", "data_frame"]


def with_other_future(rows, is_future, track, x, time):
    """Future rows move aside, those of one track end early, and someone new arrives."""
    rows = rows.assign(**{x: rows[x] + 3.0 * is_future})
    leaver = rows[track] == rows.loc[rows[time] == rows[time].max(), track].min()
    newcomer = rows[is_future & leaver].assign(**{track: 99 if rows[track].dtype.kind == "i" else "99"})
    newcomer = newcomer.replace({"AGENT": "OTHERS", "AV": "OTHERS"})
    return pd.concat([rows[~(leaver & (rows[time] == rows[time].max()))], newcomer])


def walkers(steps):
    """Five people. The third leaves before the end, and the fifth arrives late."""
    random, seen = np.random.default_rng(0), {1: range(steps), 2: range(steps), 3: range(steps - 3), 10: range(steps)}
    paths = (random.normal(0, 0.3, (11, 1, 2)) + random.normal(0, 0.05, (11, steps, 2))).cumsum(1)
    paths += random.normal(0, 2, (11, 1, 2))
    rows = [(step, person, *paths[person, step]) for person in seen | {5: range(2, steps)} for step in range(steps)]
    frame = pd.DataFrame(rows, columns=["timestep", "track_id", "x", "y"])
    return frame[[step in seen.get(person, range(2, steps)) for step, person, *_ in rows]]


def other_nuscenes_future(tables):
    """After the last frame with targets, the boxes move aside, the walker is gone, and the cone is another agent."""
    tables["instance"].append(tables["instance"][0] | {"token": "newcomer"})
    for row in list(tables["sample_annotation"]):
        if int(row["sample_token"].partition("f")[2]) > NOW + 1:
            row["translation"][0] += 3.0
            row["instance_token"] = row["instance_token"].replace("cone4", "newcomer")
            if row["instance_token"] == "walker4":
                tables["sample_annotation"].remove(row)


class Frames(NamedTuple):
    rows: pd.DataFrame
    data_ver: Spec = DRONES
    items: list = ["flight"]

    def fingerprint(self, items):
        return ""

    def reader(self):
        return self

    def read(self, item):
        return Scene.from_dataframe(self.rows, now=self.data_ver.obs_len - 1, data_ver=self.data_ver, scene_id=item)


def write_features(name, is_other, raw, folder):
    """One scene, as every split of `folder`."""
    (folder / "raw").mkdir(parents=True)
    flags, written = ["--data_dir", folder / "raw", "--mode", "val"], folder / "val"

    def changed(rows, is_future, *columns):
        return with_other_future(rows, is_future, *columns) if is_other else rows

    if name == "av1":
        rows = pd.read_csv(raw / "av1" / "val" / "data" / "2.csv")
        rows = changed(rows, rows.TIMESTAMP.rank(method="dense") > 20, "TRACK_ID", "X", "TIMESTAMP")
        rows.to_csv(folder / "raw" / "2.csv")
        flags += ["--map_dir", raw / "av1" / "map_files"]
    elif name == "av2":
        path = shutil.copytree(raw / "av2" / "val" / "2", folder / "raw" / "2") / "scenario_2.parquet"
        rows = pd.read_parquet(path)
        changed(rows, rows.timestep >= 50, "track_id", "position_x", "timestep").to_parquet(path)
    elif name == "waymo":
        (folder / "raw" / "validation.tfrecord").write_bytes(record(scenario("a", has_other_future=is_other)))
    elif name == "eth_ucy":
        rows = changed(walkers(20), walkers(20).timestep >= 8, "track_id", "x", "timestep")
        for recording in STANDARD_ROWS:
            rows.assign(timestep=10 * rows.timestep).to_csv(folder / "raw" / f"{recording}.txt", index=False)
        flags[-1], written = "test", folder / "eth" / "test"
    elif name == "sdd":
        rows = changed(walkers(20), walkers(20).timestep >= 8, "track_id", "x", "timestep")
        write_drone_videos(folder / "raw", rows.assign(timestep=12 * rows.timestep).to_numpy())
    elif name == "nuscenes":
        write_download(folder / "raw", drives=(4,), change=other_nuscenes_future if is_other else lambda _: None)
    elif name == "recording":
        rows = drive(seconds=10.9).replace({"ego": "AV"})
        changed(rows, rows.time > 4.95, "track_id", "x", "time").to_csv(folder / "drive.csv", index=False)
        flags = ["--tracks", folder / "drive.csv", "--lanes", write_geojson(folder / "lanes.geojson")]
        flags += ["--data_ver", "av2", "--mode", "val"]
    if name == "data_frame":
        write_store(Frames(changed(walkers(10), walkers(10).timestep >= 4, "track_id", "x", "timestep")), written)
    else:
        assert preprocess.main([*map(str, flags), "--save_dir", str(folder), "--workers", "1", "--no_pbar"]) == 0
    for split in ("train", "val"):
        if not (folder / split).exists():
            (folder / split).symlink_to(written)
    return folder


@pytest.fixture(scope="module")
def two_futures(raw, tmp_path_factory):
    folder = tmp_path_factory.mktemp("futures")
    return {
        name: [write_features(name, is_other, raw, folder / f"{name}{is_other}") for is_other in (False, True)]
        for name in DATA_SETS
    }


def fitted_to(folder):
    spec = Store(folder / "val").spec
    steps = [f"net.g_{key}={getattr(spec, key)}" for key in ("obs_len", "pred_len", "step_s")]
    return [f"eval.data_ver={spec.name}", *steps]


def contents(batch):
    tensors = []
    map_tensors(tensors.append, batch)
    return tensors


def batches_forecast_from(folder, dataset):
    """Run the spy along every path that forecasts. Returns its batches: those under attack, and the others."""
    flags = ["--features_dir", folder, "--no_pbar"]
    config = ["--adv_cfg_path", USER / "spy_cfg.py", "--set", *fitted_to(folder), f"dataset.dataset=spy:{dataset}"]
    Loader(Namespace(adv_cfg_path=USER / "spy_cfg.py"), "cpu").check_config()
    seen, checkpoint = sys.modules["spy"].FORECAST_FROM, folder / dataset / "last.tar"
    seen.clear()

    def count_after(run):
        before = len(seen)
        run()
        assert len(seen) > before

    count_after(lambda: train.main(list(map(str, [*flags, *config, "--output_dir", checkpoint.parent]))))
    assert len(seen) == 2  # the validation, and its figure
    flags = [folder / "scores", *flags, "--model_path", checkpoint, "--allow_seen"]
    scene, predictor = Store(folder / "val", whole_map=True)[0], Predictor.from_checkpoint(checkpoint, "cpu")
    for agents in ("focal", "scored", "complete", "all"):
        count_after(lambda agents=agents: evaluate(*flags, "--agents", agents))
        count_after(lambda agents=agents: predictor.predict(scene, agents))
    if dataset == "GoalDataset":
        drawing = ["--features_dir", folder, "--scene", scene.id, "--model_path", checkpoint, "--inches", 2]
        count_after(lambda: visualize.main([*map(str, drawing), "--output", str(folder / "figure.png")]))
    if (folder / "drive.csv").exists():
        along = predictor.predict_along(Recording.from_path(folder / "drive.csv"), "scored", stride=49)
        count_after(lambda: [next(along), next(along)])
    undisturbed = list(seen)
    count_after(lambda: evaluate(*flags, "--attack", 0.1))
    return undisturbed, seen[len(undisturbed) :]


@pytest.mark.filterwarnings("ignore:drive")
@pytest.mark.parametrize(
    ("name", "dataset"), [*((name, "GoalDataset") for name in DATA_SETS), ("eth_ucy", "CachingDataset")]
)
def test_a_spy_sees_nothing_of_the_future_on_any_path(two_futures, name, dataset):
    (ours, attacked), (theirs, _) = (batches_forecast_from(folder, dataset) for folder in two_futures[name])
    for one, other in zip(ours, theirs, strict=True):
        assert (one.track_ids, one.target_counts) == (other.track_ids, other.target_counts)
        assert (one.core_agents, one.extras["roles"]) == (other.core_agents, other.extras["roles"])
        torch.testing.assert_close(contents(one), contents(other), rtol=0, atol=1e-12)
    for batch in ours + attacked:
        assert not (batch.future.valid.any() or batch.future.xy.any() or batch.extras["goal"].any())

    first, second = (Store(folder / "val")[0] for folder in two_futures[name])
    assert not np.array_equal(first.tracks.valid, second.tracks.valid), "the two futures must differ"
    for key in ("valid", "kind"):  # an exported model gets its agents in this order
        np.testing.assert_array_equal(onnx_inputs(first)[key], onnx_inputs(second)[key])

    # Its loss is still given the future, in validation too, and the score is that of constant velocity.
    (row,) = history(two_futures[name][0] / dataset)
    assert row["given"] == 1 and row["error"] < 1e-6
    baseline = ["--adv_cfg_path", "config.constant_velocity_av1_cfg", "--set", *fitted_to(two_futures[name][1])]
    honest = evaluate(two_futures[name][1] / "honest", "--features_dir", two_futures[name][1], *baseline)
    assert history(two_futures[name][1] / dataset)[0]["minfde_k"] == pytest.approx(honest["minfde_k"], abs=1e-4)
    assert honest["minfde_k"] > 1


def shipped_cases():
    """Each shipped network, on each data set that it has a config for. A user's own borrows ETH/UCY's."""
    stems = {path.stem.removesuffix("_cfg") for path in ROOT.glob("config/*_cfg.py")}
    for name in DATA_SETS:
        data_ver = {"recording": "av2", "data_frame": "eth_ucy"}.get(name, name)
        for model in TINY:
            stem = f"routecast_{data_ver}_joint" if model == "routecast_joint" else f"{model}_{data_ver}"
            if stem in stems:
                yield pytest.param(name, model, f"config.{stem}_cfg", id=f"{name}-{model}")


@pytest.mark.parametrize(("name", "model", "config"), list(shipped_cases()))
def test_changing_adding_and_deleting_future_rows_moves_no_forecast(two_futures, name, model, config):
    torch.manual_seed(0)
    settings = [*TINY[model], *fitted_to(two_futures[name][0])]
    loader = Loader(Namespace(adv_cfg_path=config, set=settings), "cpu", verbose=False)
    predictor = Predictor(with_fixed_noise(loader.get_model()), loader.spec.horizon, "cpu", loader)
    scenes = [Store(folder / "val", whole_map=loader.reads_whole_map)[0] for folder in two_futures[name]]
    for agents in ("all",) if model.startswith("emp") else ("scored", "complete", "all"):
        ours, theirs = (predictor.predict(scene, agents) for scene in scenes)
        shared = [track for track in ours.track_ids if track in theirs.track_ids]
        assert shared
        np.testing.assert_allclose(ours.take(shared).xy, theirs.take(shared).xy, rtol=0, atol=1e-9)
        np.testing.assert_array_equal(ours.take(shared).prob, theirs.take(shared).prob)


def test_those_cases_cover_every_shipped_network():
    shipped = {Config.load(f"config.{path.stem}")["net"]["network"] for path in ROOT.glob("config/*_cfg.py")}
    assert shipped == {Config.load(case.values[2])["net"]["network"] for case in shipped_cases()}


def test_only_those_who_stay_are_scored_though_the_first_person_leaves(two_futures, tmp_path):
    folder = two_futures["eth_ucy"][1]
    scene = Store(folder / "val")[0]
    assert scene.tracks.ids[0] == "1" and not scene.tracks.valid[0, -1]
    baseline = ["--adv_cfg_path", "config.constant_velocity_eth_ucy_cfg", "--features_dir", folder]
    for agents, tracks in (("scored", [2, 10]), ("focal", [2])):
        evaluate(tmp_path, *baseline, "--agents", agents)
        assert pd.read_parquet(tmp_path / "predictions.parquet").track_id.astype(int).unique().tolist() == tracks
        assert pd.read_csv(tmp_path / "scenes.csv").track_id.tolist() == tracks

    loader = Loader(Namespace(adv_cfg_path="config.routecast_eth_ucy_cfg", set=TINY["routecast"]), "cpu", verbose=False)
    predictor = Predictor(loader.get_model(), ETH_UCY.horizon)
    everyone, scored = predictor.predict(scene), predictor.predict(scene, "scored")
    of_everyone = dict(zip(everyone.track_ids, predictor.log_likelihood(scene, everyone.xy), strict=True))
    expected = [of_everyone[track] for track in scored.track_ids]
    np.testing.assert_allclose(predictor.log_likelihood(scene, scored.xy, "scored"), expected, atol=1e-3)
    assert scene.plot(scored, inches=2).axes


def test_a_data_frame_has_its_agents_in_an_order_from_the_past():
    rows = walkers(WAYMO.steps)
    other = with_other_future(rows, rows.timestep >= WAYMO.obs_len, "track_id", "x", "timestep")
    ours, theirs = (Frames(one, WAYMO).read("a").tracks for one in (rows, other))
    assert (ours.ids.tolist(), ours.role.tolist()) == (theirs.ids.tolist(), theirs.role.tolist())


def test_the_future_is_blanked_in_simpls_batches_and_in_any_field_of_that_name():
    class Pair(NamedTuple):
        past: torch.Tensor
        future: torch.Tensor

    one = torch.ones(2)
    simpl = {"TRAJS_OBS": [one], "TRAJS_FUT": [one], "TRAJS": [{"TRAJS_POS_FUT": one, "PAD_OBS": one}]}
    assert [part.sum().item() for part in contents(blank_future(simpl))] == [2, 0, 0, 2]
    assert [part.sum().item() for part in blank_future(Pair(one, one))] == [2, 0]
    plain = blank_future(Namespace(past=one, future=np.ones(2)))
    assert plain.past.all() and not plain.future.any() and one.all()
