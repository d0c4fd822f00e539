from dataclasses import replace

import numpy as np
import pytest
import torch

import export
import train
from data.store import Store
from loader import Predictor
from models.lanecast import portable as lanecast
from models.routecast import portable as routecast
from tests.support import EXPORTS_ANY_MODEL, TINY
from utils.errors import UserError

onnxruntime = pytest.importorskip("onnxruntime")


class Exported:
    """The Argoverse 2 models have masks. The manual's test exports marginal Routecast, without them."""

    def __init__(self, checkpoint, data_ver, portable, path):
        self.data_ver, self.portable, self.has_masks = data_ver, portable, data_ver == "av2"
        export.main(["--model_path", str(checkpoint), "--output", str(path), *["--masks"] * self.has_masks])
        self.session = onnxruntime.InferenceSession(path)
        self.predictor = Predictor.from_checkpoint(checkpoint, "cpu")

    def __call__(self, scene):
        inputs = self.portable.onnx_inputs(scene)
        sizes = len(scene.tracks.ids), len(scene.lanes.xy), len(scene.lanes.links)
        return self.session.run(None, self.portable.padded(inputs, *sizes) if self.has_masks else inputs)


@pytest.fixture(scope="module", params=["lanecast_av1", "lanecast_av2", "routecast_av2_joint"])
def exported(request, features, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    model, data_ver = request.param.split("_")[:2]
    if request.param != "lanecast_av2" and not EXPORTS_ANY_MODEL:
        pytest.skip("this PyTorch cannot export this model")
    flags = f"--adv_cfg_path config.{request.param}_cfg --train_epochs 2 --train_batch_size 7 --device cpu --no_pbar"
    places = ["--features_dir", str(features / data_ver), "--output_dir", str(folder)]
    train.main([*flags.split(), *places, "--set", *TINY["lanecast" if model == "lanecast" else "routecast_joint"]])
    return Exported(
        folder / "last.tar", data_ver, lanecast if model == "lanecast" else routecast, folder / "model.onnx"
    )


@pytest.mark.slow
def test_onnx_runtime_agrees_within_a_millimetre_at_any_size(exported, any_features):
    store = Store(any_features / exported.data_ver / "val")
    scenes = [store[i] for i in range(len(store))]
    lanes = scenes[0].lanes
    for count in (0, 1):
        few = replace(lanes, xy=lanes.xy[:count], flags=lanes.flags[:count], links=lanes.links[:0], core=count)
        scenes.append(replace(scenes[0], tracks=scenes[0].tracks.take(np.arange(1)), lanes=few))
    for scene in scenes:
        xy, prob, *error_m = exported(scene)
        expected = exported.predictor.predict(scene)
        rows = [scene.tracks.ids.tolist().index(track) for track in expected.track_ids]
        np.testing.assert_allclose(xy[rows] + scene.origin, expected.xy, rtol=0, atol=1e-3)
        np.testing.assert_allclose(prob[rows], expected.prob, atol=1e-4)
        if not expected.joint:
            np.testing.assert_allclose(error_m[0][rows], expected.error_m, rtol=1e-3)


@pytest.mark.slow
def test_padding_to_fixed_sizes_changes_no_forecast(exported, features):
    scene = Store(features / exported.data_ver / "val")[0]
    agents, pieces = len(scene.tracks.ids), len(scene.lanes.xy)
    inputs = exported.portable.padded(exported.portable.onnx_inputs(scene), agents + 20, pieces + 100)
    if exported.has_masks:
        inputs["lane_xy"][pieces:] = 1.0  # whatever lies under the mask
    else:
        del inputs["lane_valid"]
    for ours, expected in zip(exported.session.run(None, inputs), exported(scene), strict=True):
        np.testing.assert_allclose(ours[:agents], expected, rtol=0, atol=1e-4)


def test_shipped_only_refuses_a_network_of_somebody_elses(trained, tmp_path):
    checkpoint = torch.load(trained["av1"], weights_only=True)
    checkpoint["config"]["net"]["network"] = "theirs:Net"
    torch.save(checkpoint, tmp_path / "m.tar")
    with pytest.raises(UserError, match="names theirs:Net, and only the classes shipped"):
        export.main(["--model_path", str(tmp_path / "m.tar"), "--output", str(tmp_path / "m.onnx"), "--shipped_only"])
