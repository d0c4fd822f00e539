from dataclasses import replace

import numpy as np
import pytest
import torch

import visualize
from data.collate import batch_of
from data.road_map import Part
from data.store import Store
from loader import Predictor
from models.routecast.encoder import RoutecastEncoder
from models.routecast.network import Routecast
from tests.support import loader_for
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


@pytest.mark.parametrize("data_ver", ["av1", "av2"])
def test_a_stored_piece_lies_on_its_element(any_features, data_ver):
    assert_pieces_lie_on_their_elements(Store(any_features / data_ver / "val", whole_map=True)[0])


def assert_pieces_lie_on_their_elements(scene):
    """Each piece has its element's flags, and lies within the box around its lines."""
    batch = batch_of([scene])
    assert torch.equal(batch.by_piece(batch.map.element_flags), batch.lane_flags) and len(scene.lanes.xy)
    for piece, element in zip(scene.lanes.xy + scene.origin, scene.lanes.element, strict=True):
        parts = [scene.map.line(element, part) for part in (Part.CENTRE, Part.LEFT_BOUNDARY, Part.RIGHT_BOUNDARY)]
        points = np.concatenate([line[:, :2] for line in parts if line is not None])
        assert (piece > points.min(0) - 0.01).all() and (piece < points.max(0) + 0.01).all()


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
