from dataclasses import replace

import numpy as np
import pytest
import torch

import export
from data.store import Store
from loader import Predictor
from models.lanecast.portable import onnx_inputs, padded
from tests.support import EXPORTS_ANY_MODEL
from utils.errors import UserError

onnxruntime = pytest.importorskip("onnxruntime")
HAS_MASKS = {"av1": False, "av2": True}


@pytest.fixture(scope="module", params=["av1", "av2"])
def exported(request, trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    if request.param == "av1" and not EXPORTS_ANY_MODEL:
        pytest.skip("this PyTorch cannot export test-time augmentation")
    masks = ["--masks"] if HAS_MASKS[request.param] else []
    export.main(["--model_path", str(trained[request.param]), "--output", str(path), *masks])
    return request.param, onnxruntime.InferenceSession(path)


def inputs_of(scene):
    inputs = onnx_inputs(scene)
    return padded(inputs, len(scene.tracks.ids), len(scene.lanes.xy)) if HAS_MASKS[scene.data_ver] else inputs


def test_onnx_runtime_agrees_within_a_millimetre_at_any_size(trained, exported, any_features):
    data_ver, session = exported
    store = Store(any_features / data_ver / "val")
    scenes, predictor = [store[i] for i in range(len(store))], Predictor.from_checkpoint(trained[data_ver], "cpu")
    lanes = scenes[0].lanes
    for count in (0, 1):
        few = replace(lanes, xy=lanes.xy[:count], flags=lanes.flags[:count], links=lanes.links[:0], core=count)
        scenes.append(replace(scenes[0], tracks=scenes[0].tracks.take(np.arange(1)), lanes=few))
    for scene in scenes:
        xy, prob, error_m = session.run(None, inputs_of(scene))
        expected = predictor.predict(scene)
        rows = [scene.tracks.ids.tolist().index(track) for track in expected.track_ids]
        np.testing.assert_allclose(xy[rows] + scene.origin, expected.xy, rtol=0, atol=1e-3)
        np.testing.assert_allclose(prob[rows], expected.prob, atol=1e-4)
        np.testing.assert_allclose(error_m[rows], expected.error_m, rtol=1e-3)


def test_padding_to_fixed_sizes_changes_no_forecast(exported, features):
    data_ver, session = exported
    scene = Store(features / data_ver / "val")[0]
    agents, pieces = len(scene.tracks.ids), len(scene.lanes.xy)
    inputs = padded(onnx_inputs(scene), agents + 20, pieces + 100)
    if HAS_MASKS[data_ver]:
        inputs["lane_xy"][pieces:] = 1.0  # whatever lies under the mask
    else:
        del inputs["lane_valid"]
    for ours, expected in zip(session.run(None, inputs), session.run(None, inputs_of(scene)), strict=True):
        np.testing.assert_allclose(ours[:agents], expected, rtol=0, atol=1e-4)


def test_shipped_only_refuses_a_network_of_somebody_elses(trained, tmp_path):
    checkpoint = torch.load(trained["av1"], weights_only=True)
    checkpoint["config"]["net"]["network"] = "theirs:Net"
    torch.save(checkpoint, tmp_path / "m.tar")
    with pytest.raises(UserError, match="names theirs:Net, and only the classes shipped"):
        export.main(["--model_path", str(tmp_path / "m.tar"), "--output", str(tmp_path / "m.onnx"), "--shipped_only"])
