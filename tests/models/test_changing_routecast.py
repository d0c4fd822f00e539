from dataclasses import replace

import numpy as np
import pytest
import torch

import visualize
from data.collate import batch_of
from data.recordings import Recording
from data.recordings.sensor_logs import logs_in
from data.spec import AV2
from data.store import Store
from loader import Predictor
from models.routecast.encoder import RoutecastEncoder
from models.routecast.network import Routecast
from tests.support import ROOT, assert_pieces_lie_on_their_elements, loader_for
from tests.test_docs import blocks
from utils.errors import UserError


class WithLimits(Routecast):
    whole_map = True

    def extra_features(self, view, data):
        return {"route": view.routes.along(data.by_piece(data.map.speed_limit_m_s)), "own": view.lost_s[:, None]}


def test_a_subclass_adds_features_without_counting_them(features):
    scene, cfg = Store(features / "av1" / "val", whole_map=True)[0], loader_for("routecast").config["net"]
    limits = np.arange(1.0, len(scene.map.elements.ids) + 1)
    limited = replace(scene, map=replace(scene.map, elements=replace(scene.map.elements, speed_limit_m_s=limits)))
    net = WithLimits(cfg, "cpu").eval()
    inputs = net.pre_process(batch_of([limited], "focal"))
    pieces, found = inputs.view.routes.pieces[0], inputs.features.route[0, :, -inputs.view.routes.xy.shape[2] :]
    assert pieces.any() and (found.numpy() == np.append(0, limits[scene.lanes.element])[pieces]).all()
    assert not torch.allclose(net(inputs)["tokens"], net(net.pre_process(batch_of([scene], "focal")))["tokens"])


def test_the_encoder_alone_gives_routecasts_tokens_once_a_target(features):
    loader, batch = loader_for("routecast"), batch_of(list(Store(features / "av1" / "val")))
    whole, alone = loader.get_model().eval(), RoutecastEncoder(loader.config["net"], "cpu").eval()
    assert not alone.load_state_dict(whole.state_dict(), strict=False).missing_keys
    tokens, _ = alone.encode(alone.pre_process(batch))
    torch.testing.assert_close(tokens, whole(whole.pre_process(batch))["tokens"][: len(batch.targets)])


def test_the_manuals_other_head_forecasts(features):
    names = {}
    exec(dict(blocks((ROOT / "docs" / "routecast.md").read_text()))["python"], names)
    net, scene = names["PlainHead"](loader_for("routecast").config["net"], "cpu"), Store(features / "av1" / "val")[0]
    forecast = Predictor(net, scene.spec.horizon).predict(scene, "focal")
    assert forecast.xy.shape == (1, 6, 30, 2) and np.abs(forecast.xy[:, :, 0] - scene.origin).max() < 5


def test_a_recordings_piece_lies_on_its_element(shared):
    recording = Recording.from_path(next(iter(logs_in(shared / "data" / "av2_sensor"))))
    assert_pieces_lie_on_their_elements(recording.windows(AV2).scene(60))


def test_turning_is_read_and_mirrored(features):
    scene, net = Store(features / "av2" / "val")[0], loader_for("routecast", "av2", "net.use_turning=true").get_model()
    heading = scene.tracks.heading.copy()
    heading[0, :50] = heading[0, 49] + 0.01 * np.arange(-49, 1)  # it has been turning left
    turning = replace(scene, tracks=replace(scene.tracks, heading=heading))
    plain, mirrored = net.eval().pre_process(batch_of([turning], "focal")).view.turned
    np.testing.assert_allclose(plain, np.sin(0.01 * np.arange(-49, 1)), atol=1e-5)
    assert torch.equal(mirrored, -plain)


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_a_stored_piece_lies_on_its_element(any_features, data_ver):
    assert_pieces_lie_on_their_elements(Store(any_features / data_ver / "val", whole_map=True)[0])


def test_a_batch_without_the_elements_says_how_to_get_them(features):
    with pytest.raises(UserError, match="whole_map = True"):
        batch_of([Store(features / "av1" / "val")[0]]).by_piece(torch.zeros(1, 9))


def test_a_targets_routes_and_mixture_are_drawn_where_it_drives(features, trained, tmp_path):
    scene, predictor = Store(features / "av1" / "val")[0], Predictor.from_checkpoint(trained["av1"], "cpu")
    forecast = predictor.predict(scene)
    track = forecast.track_ids[1]
    sketch, now = predictor.sketch(scene, track), scene.tracks.xy[scene.tracks.ids == track, 19] + scene.origin
    assert sketch.weight.sum() == pytest.approx(1, abs=1e-4) and np.abs(sketch.paths[:, :, 0] - now).max() < 1e-3
    np.testing.assert_allclose(sketch.ends[:, :, 1:].mean(2), sketch.paths[:, :, -1], atol=1e-2)
    mean_end = np.einsum("rc,rcx->x", sketch.weight / sketch.weight.sum(dtype=float), sketch.paths[:, :, -1] - now)
    assert np.hypot(*(mean_end - forecast.prob[1] @ (forecast.xy[1, :, -1] - now))) < 1

    flags = ["--features_dir", features / "av1", "--scene", scene.id, "--model_path", trained["av1"]]
    flags = [*map(str, flags), "--output", str(tmp_path / "routes.svg"), "--routes"]
    visualize.main(flags)
    assert "free route: " in (tmp_path / "routes.svg").read_text()
    with pytest.raises(UserError, match="has no track nobody"):
        visualize.main([*flags, "nobody"])
