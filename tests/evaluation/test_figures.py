"""What a figure shows, read from its artists and its files; and scenes, batches and forecasts in a notebook."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex

import visualize
from data.batch import Batch
from data.collate import batch_of
from data.road_map import Part
from data.stack import crop
from data.store import Store
from evaluation.draw import ZOrder
from evaluation.forecast import Forecast
from tests.support import ROOT, evaluate, predictor_for
from utils.errors import UserError

CHANCES = [0.1, 0.6, 0.3]


@pytest.fixture(scope="module")
def scene(features):
    return Store(features / "av2" / "val", whole_map=True)[0]


def sideways(scene, joint=False, agents=3):
    """Mode m of each agent is its true future, moved 1 + m metres along x."""
    rows = np.flatnonzero(scene.tracks.valid.all(1))[:agents]
    truth = scene.tracks.xy[rows, None, scene.obs_len :] + scene.origin
    xy = truth + np.array([[1.0, 0], [2, 0], [3, 0]])[:, None]
    return Forecast(scene.id, scene.tracks.ids[rows].tolist(), xy, np.tile(CHANCES, (len(rows), 1)), joint=joint)


def lines_in(axes, layer):
    return [one for one in axes.collections if isinstance(one, LineCollection) and one.zorder == layer]


def paths_in(axes, layer):
    return [path.vertices for lines in lines_in(axes, layer) for path in lines.get_paths()]


def test_turning_sends_the_focal_agent_up_and_takes_everything_along(scene):
    plain, turned = (scene.plot(sideways(scene), heading_up=up, zoom=0.1).axes[0] for up in (False, True))
    turn = np.exp(1j * (np.pi / 2 - scene.tracks.heading[0, scene.obs_len - 1]))
    assert abs(turn - 1) > 0.1
    for layer in (ZOrder.LANE, ZOrder.OTHERS_PATH, ZOrder.FOCAL_PATH, ZOrder.FOCAL_TRACK):
        before, after = (np.concatenate(paths_in(axes, layer)) @ [1, 1j] for axes in (plain, turned))
        np.testing.assert_allclose(after, before * turn, atol=1e-3)
    history, _ = paths_in(turned, ZOrder.FOCAL_TRACK)
    across, up = history[-1] - history[-3]
    assert up > 5 * abs(across)


def test_zoom_narrows_the_view_and_leaves_out_what_is_beyond_it(scene):
    wide, close = (scene.plot(zoom=zoom).axes[0] for zoom in (1, 4))
    assert np.ptp(wide.get_xlim()) == pytest.approx(4 * np.ptp(close.get_xlim()))
    assert len(paths_in(close, ZOrder.LANE)) < len(paths_in(wide, ZOrder.LANE))


def test_marks_are_drawn_as_they_are_painted(scene):
    lines = scene.map.lines
    chosen = np.flatnonzero(lines.part == Part.LEFT_BOUNDARY)[0]

    def paint(mark):
        marks = np.where(np.arange(len(lines.mark)) == chosen, mark, "NONE")
        painted = replace(scene, map=replace(scene.map, lines=replace(lines, mark=marks)))
        strokes = lines_in(painted.plot(zoom=0.1).axes[0], ZOrder.PAINT)
        return [(to_hex(one.get_color()[0]), bool(one.get_linestyle()[0][1]), len(one.get_paths())) for one in strokes]

    assert paint("NONE") == []
    assert paint("DASHED_WHITE") == [("#ffffff", True, 1)]
    assert paint("DOUBLE_SOLID_YELLOW") == [("#e3c800", False, 2)]
    assert paint("DASH_SOLID_WHITE") == [("#ffffff", True, 1), ("#ffffff", False, 1)]
    assert not lines_in(scene.without_map().plot().axes[0], ZOrder.PAINT)


def test_a_real_map_has_paint_and_each_shared_boundary_is_drawn_once(real):
    scene = Store(real / "av2" / "val", whole_map=True)[0]
    lines = scene.map.lines
    painted = [line for line, mark in enumerate(lines.mark) if mark == "DASHED_WHITE"]
    distinct = {frozenset(map(tuple, lines.points(line).tolist())) for line in painted}
    strokes = lines_in(scene.plot(zoom=0.01).axes[0], ZOrder.PAINT)
    (dashed,) = [one for one in strokes if one.get_linestyle()[0][1] and to_hex(one.get_color()[0]) == "#ffffff"]
    assert len(dashed.get_paths()) == len(distinct) < len(painted)


def test_other_agents_show_their_most_probable_modes(scene):
    forecast = sideways(scene)
    for count, modes in ((0, []), (1, [1]), (2, [2, 1])):
        axes = scene.plot(forecast, other_modes=count, zoom=0.1).axes[0]
        _histories, *drawn = lines_in(axes, ZOrder.OTHERS_PATH)
        assert len(drawn) == len(modes) and len(paths_in(axes, ZOrder.FOCAL_PATH)) == 3
        for lines, mode in zip(drawn, modes, strict=True):
            np.testing.assert_allclose(lines.get_segments(), forecast.xy[1:, mode] - scene.origin)
    assert axes.get_title() == "the best mode ends 1.00 m off"


def test_a_world_has_one_colour_and_may_have_a_panel(scene):
    forecast = sideways(scene, joint=True)
    axes = scene.plot(forecast, zoom=0.1).axes[0]
    focal, others = lines_in(axes, ZOrder.FOCAL_PATH), lines_in(axes, ZOrder.OTHERS_PATH)[1:]
    colours = [[to_hex(lines.get_color()[0]) for lines in agents] for agents in (focal, others)]
    assert colours[0] == colours[1] and len(set(colours[0])) == 3
    assert [text.get_text() for text in axes.get_legend().texts] == ["world 1: 60%", "world 2: 30%", "world 3: 10%"]
    assert axes.get_title() == "the best, world 3, ends 1.00 m off"

    panels = scene.plot({"Ours": forecast}, world_panels=2).axes
    assert [axes.get_title().splitlines() for axes in panels] == [
        ["Ours, world 1: 60%", "its agents end 2.00 m off"],
        ["Ours, world 2: 30%", "its agents end 3.00 m off"],
    ]
    np.testing.assert_allclose(paths_in(panels[1], ZOrder.FOCAL_PATH), forecast.xy[:1, 2] - scene.origin)
    with pytest.raises(UserError, match="needs a joint forecast"):
        scene.plot(sideways(scene), world_panels=2)


def test_text_stays_text_however_the_figure_is_saved(scene, features, tmp_path):
    title = r"$\x$ a_b"
    evaluate(tmp_path, "--adv_cfg_path", "config.constant_velocity_av2_cfg", "--features_dir", features / "av2")
    flags = ["--features_dir", features / "av2", "--scene", scene.id, "--predictions", tmp_path / "predictions.parquet"]
    flags = [*map(str, flags), "--title", "", "--heading_up", "--zoom", "0.5", "--titles", title]
    figure = scene.plot({title: sideways(scene)}, title="")
    for suffix in ("pdf", "svg"):
        visualize.main([*flags, "--output", str(tmp_path / f"script.{suffix}")])
        figure.savefig(tmp_path / f"notebook.{suffix}")
    for name in ("script", "notebook"):
        pdf, svg = (tmp_path / f"{name}.pdf").read_bytes(), (tmp_path / f"{name}.svg").read_text()
        assert b"/CIDFontType2" in pdf and b"/Type3" not in pdf
        assert f">{title}<" in svg and ">lane boundary<" in svg and "Scene" not in svg
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="2 titles for 1 files"):
        visualize.main([*flags, "another", "--output", str(tmp_path / "two.png")])


def test_a_store_of_the_first_release_is_drawn_without_marks(tmp_path, capsys):
    folder = ROOT / "tests" / "formats" / "v1" / "av2"
    visualize.main(["--features_dir", str(folder), "--scene", "2", "--output", str(tmp_path / "old.svg")])
    assert ">lane centre<" in (tmp_path / "old.svg").read_text()
    assert "marks are not drawn" in capsys.readouterr().out


def test_a_plot_follows_a_shorter_horizon_and_refuses_another_scenes_forecast(scene):
    short = sideways(crop(scene, scene.obs_len, 20))
    _, truth = paths_in(scene.plot(short).axes[0], ZOrder.FOCAL_TRACK)
    assert len(truth) == 1 + 20
    with pytest.raises(UserError, match="the forecast is for scene other"):
        scene.plot(replace(short, scene_id="other"))


def test_records_print_in_a_few_lines(scene):
    @dataclasses.dataclass(frozen=True)
    class Wider(Batch):
        speed: np.ndarray

    batch, agents = batch_of([scene] * 40, "all"), len(scene.tracks.ids)
    expected = [
        (scene, f"Scene {scene.id} of av2"),
        (scene.tracks, f"xy [{agents}, 110, 2]"),
        (scene.lanes, f"core={scene.lanes.core}"),
        (scene.map, "lines: element"),
        (batch, f"observed: xy [40, {agents}, 50, 2]"),
        (batch.observed, "Paths(xy"),
        (batch.map, "MapBatch(element_kind [40,"),
        (Wider(**vars(batch), speed=np.zeros((40, 99))), "added: speed [40, 99]"),
        (sideways(scene, joint=True), "3 agents, 3 worlds"),
    ]
    for record, phrase in expected:
        assert phrase in repr(record) and len(repr(record).splitlines()) <= 6 and len(repr(record)) < 600


def test_a_predictor_takes_many_scenes_a_batch_at_a_time(features):
    store, predictor = Store(features / "av1" / "val"), predictor_for("lanecast", "av1")
    sizes, pre_process = [], predictor.net.pre_process
    predictor.net.pre_process = lambda batch: sizes.append(len(batch)) or pre_process(batch)
    forecasts = predictor(store, "focal", batch_size=3)
    assert sizes == [3, 3, 1]
    for scene, forecast in zip(store, forecasts, strict=True):
        assert forecast.scene_id == scene.id
        np.testing.assert_allclose(forecast.xy, predictor(scene, "focal").xy, atol=1e-3)
    assert predictor.predict([]) == [] and len(predictor.predict(iter([store[0]]))) == 1
    with pytest.raises(UserError, match="takes scenes, not a str"):
        predictor.predict("2645.csv")
