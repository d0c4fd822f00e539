"""Public data sets' tables and maps, and tables that --columns explains. Every value is made up."""

import json
import sys

import numpy as np
import pandas as pd
import pytest

from data.recordings import Recording, read_recording
from data.recordings.lanes import roads_from
from data.recordings.layouts import Layout, files_with
from data.recordings.projection import Projection
from data.road_map import Element, Link, Part
from data.spec import AV2, ETH_UCY
from data.vocabulary import Flag, Kind
from utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, text):
    with open(name, "w") as file:
        file.write(text)
    return name


def table(name, header, rows, sep=","):
    return put(name, "\n".join([header] * bool(header) + [sep.join(map(str, row)) for row in rows]) + "\n")


def agents(path, lanes=(), spec=AV2, **options):
    """By id, at the first whole scene's present: kind, place, speed, heading and size."""
    scene = Recording.from_path(path, lanes, **options).windows(spec).scene(spec.obs_len - 1)
    tracks, now = scene.tracks, spec.obs_len - 1
    columns = {
        "kind": tracks.kind,
        "x": tracks.xy[:, now, 0] + scene.origin[0],
        "y": tracks.xy[:, now, 1] + scene.origin[1],
    }
    columns["speed"] = np.hypot(*(tracks.xy[:, now] - tracks.xy[:, now - 1]).T) / spec.step_s
    if tracks.heading is not None:
        columns["degrees"] = np.degrees(tracks.heading[:, now]).round(2) % 360
    if tracks.size is not None:
        columns |= {"length": tracks.size[:, now, 0], "width": tracks.size[:, now, 1]}
    return pd.DataFrame(columns, tracks.ids).sort_index()


def near(*values):
    return pytest.approx(values, abs=2e-3)


FRAMES = range(1, 131)
INTERACTION = "track_id,frame_id,timestamp_ms,agent_type,x,y,vx,vy"


@pytest.mark.parametrize(
    ("names", "headings"),
    [
        (("vehicle_tracks_000.csv", "pedestrian_tracks_000.csv"), {"psi_rad": 0.05}),
        (("Veh_smoothed_tracks.csv", "Ped_smoothed_tracks.csv"), {"yaw_rad": 0.05, "heading_rad": 0.0}),
    ],
)
def test_interaction_and_sind_keep_one_recording_in_two_files(names, headings):
    cars = [
        (n, f, 100 * f, "car", 950 + 0.8 * f - 12 * n, 1000, 8, 0, *headings.values()) for n in (1, 2) for f in FRAMES
    ]
    people = [(f"P{n}", f, 100 * f, "pedestrian/bicycle", 990 + n, 0.12 * f, 0, 1.2) for n in (1, 2) for f in FRAMES]
    table(names[0], ",".join([INTERACTION, *headings]), cars), table(names[1], INTERACTION, people)
    for name in names:
        found = agents(name)
        assert found["kind"].tolist() == [Kind.VEHICLE] * 2 + [Kind.PEDESTRIAN] * 2
        assert tuple(found["degrees"]) == near(2.86, 2.86, 90, 90)


def test_joined_files_may_use_one_id_for_two_road_users():
    people = table(
        "ped.csv", "id,frame,label,x_est,y_est", [(n, f, "ped", f / 20, n) for f in range(290) for n in (0, 1)]
    )
    car = table("veh.csv", "id,frame,label,x_est,y_est", [(0, f, "veh", 12, f / 8) for f in range(290)])
    found = agents([people, car], columns="x=x_est y=y_est", clock_hz=24)
    assert found["kind"].to_dict() == {"1": Kind.PEDESTRIAN, "1/0": Kind.PEDESTRIAN, "2/0": Kind.VEHICLE}
    other = table("bus.csv", "id,frame,u,v", [(5, f, f, 0) for f in range(290)])
    with pytest.raises(UserError, match="bus.csv: no column for x, y"):
        agents([people, other], columns="x=x_est y=y_est", clock_hz=24)


def test_highd_has_corners_a_y_that_points_down_and_files_beside_it(tmp_path):
    vehicles = [(1, 4.6, 1.9, "Car", 30.0, 20.0, 23.0), (2, 16.0, 2.5, "Truck", -22.0, 400.0, 10.5)]
    rows = [
        (f, n, x + v * f / 25 - long / 2, y - wide / 2, long, wide, v, 0, 0, 0, 2)
        for n, long, wide, _, v, x, y in vehicles
        for f in range(1, 301)
    ]
    table("01_tracks.csv", "frame,id,x,y,width,height,xVelocity,yVelocity,xAcceleration,yAcceleration,laneId", rows)
    with pytest.raises(UserError, match="highD has its types in NN_tracksMeta.csv"):
        agents("01_tracks.csv", clock_hz=25)
    table("01_tracksMeta.csv", "id,width,height,class", [row[:4] for row in vehicles])
    table(
        "01_recordingMeta.csv",
        "id,frameRate,upperLaneMarkings,lowerLaneMarkings",
        [(1, 25, "8.6;12.4;16.2", "21.1;24.9")],
    )
    assert tuple(agents("01_tracks.csv").loc["2"]) == near(Kind.VEHICLE, 291.32, -10.5, 22, 180, 16, 2.5)
    assert {files_with(path)[0].name for path in tmp_path.iterdir()} == {"01_tracks.csv"}
    centres = Recording.from_path("01_tracks.csv").roads.centres
    assert [(round(line[0, 1], 2), line[1, 0] > line[0, 0]) for line in centres] == [(-14.3, 0), (-10.5, 0), (-23, 1)]


def test_ind_has_its_types_its_rate_and_its_maps_origin_beside_it():
    users = [(0, "car", 8.0, 200.0), (1, "pedestrian", 1.3, 90.0), (2, "bicycle", 4.5, 315.0)]
    rows = []
    for n, _, speed, degrees in users:
        vx, vy = speed * np.cos(np.radians(degrees)), speed * np.sin(np.radians(degrees))
        rows += [(0, n, f, f, 90 + vx * f / 25, 5 * n + vy * f / 25, degrees, 0, 0, vx, vy) for f in range(300)]
    names = "recordingId,trackId,frame,trackLifetime,xCenter,yCenter,heading,width,length,xVelocity,yVelocity"
    (
        table("00_tracks.csv", names, rows),
        table("00_tracksMeta.csv", "recordingId,trackId,class", [(0, *u[:2]) for u in users]),
    )
    table("00_recordingMeta.csv", "recordingId,frameRate,xUtmOrigin,yUtmOrigin", [(0, 25.0, 499_950, 5_538_620)])
    found = agents("00_tracks.csv")
    assert found["kind"].tolist() == [Kind.VEHICLE, Kind.PEDESTRIAN, Kind.CYCLIST]
    assert tuple(found["speed"]) == near(8, 1.3, 4.5) and tuple(found["degrees"]) == near(200, 90, 315)
    lanes = put("lanes.geojson", json.dumps({"type": "LineString", "coordinates": [[9, 50], [9, 50.0005]]}))
    start = Recording.from_path("00_tracks.csv", lanes).roads.centres[0][0]
    assert tuple(start) == pytest.approx((50, 10.703), abs=0.01)  # 50° N on zone 32's meridian is 5,538,630.7 m north


NGSIM = "Vehicle_ID,Frame_ID,Total_Frames,Global_Time,Local_X,Local_Y,Global_X,Global_Y,v_length,v_Width,v_Class,v_Vel"


def ngsim_rows(start_ms=1_100_000_000_000, *more):
    return [(n, f, 130, start_ms + 100 * f, 12 * n, 4 * f, 0, 0, 15, 6, 2, 40, *more) for n in (1, 2) for f in FRAMES]


def test_ngsim_is_in_feet_at_the_front():
    expected = near(Kind.VEHICLE, 12 * 0.3048, (200 - 7.5) * 0.3048, 12.192, 90, 4.572, 1.8288)
    assert tuple(agents(table("ngsim.csv", NGSIM, ngsim_rows())).loc["1"]) == expected
    table("renamed.csv", NGSIM.replace("Local_X", "x").replace("Local_Y", "y"), ngsim_rows())
    with pytest.raises(UserError, match="like NGSIM's.*--columns x=x:ft y=y:ft"):
        agents("renamed.csv")
    assert tuple(agents("renamed.csv", columns="x=x:ft y=y:ft").loc["1"]) == expected


def test_ngsims_sites_and_periods_are_recordings_of_their_own(tmp_path):
    rows = [*ngsim_rows(10**12, "i-80"), *ngsim_rows(10**12 + 5000, "i-80"), *ngsim_rows(10**12, "us-101")]
    whole = read_recording([tmp_path / table("all.csv", f"{NGSIM},Location", rows)], (), Layout()).checked(AV2)
    assert {part.id: len(part.observations.track) for part in whole.parts()} == dict.fromkeys(
        ["all_i-80_1", "all_i-80_2", "all_us-101_1"], 260
    )


def test_sumo_gives_the_same_as_xml_and_as_csv():
    steps, rows = [], []
    for f in range(130):
        car = f'<vehicle id="v0" x="{f / 2}" y="-1.75" angle="90.00" type="DEFAULT_VEHTYPE" speed="5.00"/>'
        people = f'<person id="p" x="3" y="{f / 10}" angle="0"/><person id="rider" x="{f / 2}" y="0" vehicle="v0"/>'
        steps.append(f'<timestep time="{f / 10:.2f}">{car}{people}</timestep>')
        rows += [(f / 10, 90, "v0", "DEFAULT_VEHTYPE", f / 2, -1.75, *[""] * 4), (f / 10, *[""] * 5, 0, "p", 3, f / 10)]
    put("fcd.xml", f'<?xml version="1.0"?>\n<!-- <configuration/> -->\n<fcd-export>{"".join(steps)}</fcd-export>')
    names = "timestep_time vehicle_angle vehicle_id vehicle_type vehicle_x vehicle_y"
    names += " person_angle person_id person_x person_y"
    table("fcd.csv", names.replace(" ", ";"), rows, ";")
    for name in ("fcd.xml", "fcd.csv"):
        found = agents(name)
        assert found.index.tolist() == ["p", "v0"]
        assert tuple(found.to_numpy().ravel()) == near(Kind.PEDESTRIAN, 3, 4.9, 1, 90, Kind.VEHICLE, 24.5, -1.75, 5, 0)


_STEPS = [(k, n) for k in range(30) for n in (1, 2)]
_NUMBERED = "time=1 track_id=2 x=3"
OTHERS = {  # header, rows, separator, options, speed
    "drone": (
        "Vehicle_ID,Timestamp,Local_X,Local_Y,Latitude,Longitude,Vehicle_Class",
        [(1, f"2021-03-04 10:00:{f / 30:06.3f}", 150_000 + f / 4, 500_000, 36.5, 127.5, 0) for f in range(360)],
        ",",
        {"columns": "x=Local_X y=Local_Y type=Vehicle_Class", "types": "0=car"},
        7.5,
    ),
    "carla": (
        "frame,id,type,location_x,location_y",
        [(9000 + f, 1, "vehicle.make.model", 7 * f / 20, 4) for f in range(260)],
        ",",
        {"columns": "x=location_x y=location_y:-m", "clock_hz": 20},
        7,
    ),
    "osi": (
        "total_nanos,idx,x,y,type",
        [(33_000_000 * f, 0, 9 * 0.033 * f, 3, 2) for f in range(400)],
        ",",
        {"columns": "time=total_nanos track_id=idx", "types": {2: "car"}},
        9,
    ),
    "one track": (
        ",timestamp,x,y",
        [(k, 0.08 * k, 0.3 * k, 15) for k in range(160)],
        ",",
        {"columns": "track_id="},
        3.75,
    ),
    "walkers": (
        "",
        [(10 * k, n, k / 2, n) for k, n in _STEPS],
        " ",
        {"columns": f"{_NUMBERED} y=4", "clock_hz": 25},
        1.25,
    ),
    "obsmat": (
        "",
        [["", *(f"{value:.7e}" for value in (600 + 6 * k, n, k / 2, 0, n))] for k, n in _STEPS],
        "   ",
        {"columns": f"{_NUMBERED} y=5", "clock_hz": 15},
        1.25,
    ),
    "trajnet": (
        "",
        [(10 * k, f"{n}.0", *((k / 2, n) if k < 8 else "??")) for k, n in _STEPS],
        " ",
        {"columns": f"{_NUMBERED} y=4", "clock_hz": 25},
        1.25,
    ),
    "boxes that are lost": (
        "",
        [(0, 100 + f % 200, 300, 130 + f % 200, 340, f, int(f >= 200), '"Biker"') for f in range(400)],
        " ",
        {"columns": "track_id=1 x=2:0.1 y=3:0.1 x_max=4:0.1 y_max=5:0.1 time=6 lost=7 type=8", "clock_hz": 30},
        3,
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_table_is_read_by_its_columns(name):
    header, rows, separator, options, speed = OTHERS[name]
    table("other.txt", header, rows, separator)
    with pytest.raises(UserError, match="--columns"):
        agents("other.txt", spec=ETH_UCY)
    found = agents("other.txt", spec=AV2 if header else ETH_UCY, **options)
    assert found["speed"].tolist() == pytest.approx([speed] * len(found), rel=0.01)
    assert found.index[0] in ("0", "1", "other") and (name != "boxes that are lost" or found["y"].iloc[0] == 32)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("track_id; type; traveled_d; avg_speed; lat; lon; speed\n1; Car; 1; 2; 3; 4; 5; 3; 4; 5\n", "pNEUMA"),
        ('{"scene": {"id": 0}}\n{"track": {"f": 1}}\n', r"TrajNet\+\+"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n", "git lfs pull"),
        ('<?xml version="1.0"?>\n<OpenDRIVE><road/></OpenDRIVE>', "OpenDRIVE.*netconvert"),
        ("PK\x03\x04", "workbook"),
        ("<gpx><trk/></gpx>", "root <gpx>"),
        ("<fcd-export><timestep", "truncated|root <fcd-export>"),
    ],
)
def test_a_format_that_we_lack_is_named(content, named):
    for read in (Recording.from_path, roads_from):
        with pytest.raises(UserError, match=f"file.csv: .*({named})"):
            read(put("file.csv", content))


# --- Maps ---


def links(roads, kind):
    found, ids = roads.road_map.links, roads.road_map.elements.ids
    return set(zip(ids[found.element[found.kind == kind]], found.other_id[found.kind == kind], strict=True))


def lanelet2(reversed_ways=(), is_local=False):
    """Two lanes run east, then one goes on. One runs west beside them, and a crossing lies across all."""

    def tags(**values):
        return "".join(f'<tag k="{key}" v="{value}"/>' for key, value in values.items())

    parts = []
    for x in (-40, 0, 40, 80):
        for y in (-7, -3.5, 0, 3.5):
            place = (
                f'lat="" lon="">{tags(local_x=x, local_y=y)}'
                if is_local
                else f'lat="{y / 110_683}" lon="{x / 111_429}">'
            )
            parts.append(f'<node id="{x},{y}" {place}</node>')
    painted = {"type": "line_thin"}
    ways = {
        "kerb": ([(x, -7) for x in (-40, 0)], {"type": "curbstone"}),
        "more_kerb": ([(x, -7) for x in (40, 0)], {}),
        "between": ([(x, -3.5) for x in (-40, 0, 40)], painted | {"subtype": "dashed_solid"}),
        "middle": ([(x, 0) for x in (-40, 0, 40)], painted | {"subtype": "solid_solid", "color": "yellow"}),
        "north": ([(x, 3.5) for x in (-40, 40)], {}),
        "on_left": ([(40, 0), (80, 0)], {"type": "virtual"}),
        "on_right": ([(40, -3.5), (80, -3.5)], {"type": "virtual"}),
        "stop": ([(0, -7), (0, 3.5)], {"type": "stop_line"}),
        "zebra": ([(40, -7), (40, 3.5)], {}),
    }
    for name, (nodes, own) in ways.items():
        if name in reversed_ways:
            nodes, own = nodes[::-1], own | ({"subtype": "solid_dashed"} if name == "between" else {})
        parts.append(f'<way id="{name}">' + "".join(f'<nd ref="{x},{y}"/>' for x, y in nodes) + f"{tags(**own)}</way>")
    parts.append(
        f'<relation id="sign">{tags(type="regulatory_element", subtype="speed_limit", sign_type="15mph")}</relation>'
    )
    lanelets = {
        "-1": ("middle", "between", '<member type="relation" ref="sign" role="regulatory_element"/>'),
        "slow": (
            "between",
            "kerb",
            tags(subtype="bus_lane", speed_limit="36") + '<member ref="more_kerb" role="right"/>',
        ),
        "west": ("middle", "north", tags(subtype="road")),
        "on": ("on_left", "on_right", ""),
        "crossing": ("stop", "zebra", tags(subtype="crosswalk")),
    }
    for name, (left, right, more) in lanelets.items():
        members = f'<member type="way" ref="{left}" role="left"/><member type="way" ref="{right}" role="right"/>'
        parts.append(f'<relation id="{name}">{members}{more}{tags(type="lanelet")}</relation>')
    return put("road.osm", f'<?xml version="1.0"?>\n<osm version="0.6">{"".join(parts)}</osm>')


@pytest.mark.parametrize(
    "options", [{}, {"is_local": True}, {"reversed_ways": ["between", "north", "on_left", "on_right"]}]
)
def test_lanelet2_gives_lanes_boundaries_marks_links_and_limits(options):
    roads = roads_from(lanelet2(**options))
    road_map, ends = roads.road_map, [line[[0, -1]].ravel() for line in roads.centres]
    expected = [(-40, -1.75, 40, -1.75), (-40, -5.25, 40, -5.25), (40, 1.75, -40, 1.75), (40, -1.75, 80, -1.75)]
    np.testing.assert_allclose(ends, expected, atol=0.002)
    assert links(roads, Link.SUCCESSOR) == {("-1", "on")}
    assert links(roads, Link.LEFT_NEIGHBOUR) == {("-1", "west"), ("west", "-1"), ("slow", "-1")}
    assert links(roads, Link.RIGHT_NEIGHBOUR) == {("-1", "slow")}
    marks = road_map.lines.mark[np.isin(road_map.lines.part, [Part.LEFT_BOUNDARY, Part.RIGHT_BOUNDARY])]
    assert marks[:4].tolist() == ["DOUBLE_SOLID_YELLOW", "DASH_SOLID_WHITE", "SOLID_DASH_WHITE", "NONE"]
    np.testing.assert_allclose(road_map.line(0, Part.RIGHT_BOUNDARY)[0, :2], [-40, -3.5], atol=0.002)
    np.testing.assert_allclose(road_map.elements.speed_limit_m_s[:3], [6.7056, 10, np.nan])
    flags = [{Flag(flag).name for flag in np.flatnonzero(row)} for row in road_map.elements.flags]
    assert flags[0] == {"VEHICLE_LANE", "LEFT_SOLID", "RIGHT_CROSSABLE", "LEFT_NEIGHBOUR", "RIGHT_NEIGHBOUR"}
    assert "BUS_LANE" in flags[1] and "INTERSECTION" in flags[3]
    assert road_map.elements.kind[4:].tolist() == [Element.ROAD_EDGE, Element.STOP_LINE, Element.CROSSING]


def test_maps_near_zero_are_projected_as_interaction_does():
    assert tuple(Projection().to_metres(np.array([[0.00893057096, 0.00911336406]]))[0]) == near(995.12203, 1008.68397)
    lines = [[[x / 111_429, y / 110_683] for x in xs] for xs, y in (((-40, 40), -1.75), ((40, -40), 1.75))]
    roads = roads_from(put("lanes.geojson", json.dumps({"type": "MultiLineString", "coordinates": lines})))
    np.testing.assert_allclose(roads.centres, [[(-40, -1.75), (40, -1.75)], [(40, 1.75), (-40, 1.75)]], atol=0.002)


def test_tracks_and_lanes_in_degrees_share_one_zone():
    longitude = 11.9995 + np.arange(130) * 1e-5  # the lane's middle lies in the next zone
    tracks = table("gps.csv", "id,time,lat,lon", [(1, step / 10, 48, x) for step, x in enumerate(longitude[:60])])
    lanes = table("lanes.csv", "lane_id,latitude,longitude", [("a", 48, x) for x in longitude])
    recording = Recording.from_path(tracks, lanes)
    np.testing.assert_allclose(recording.roads.centres[0][:60], recording.observations.values[:, :2], atol=1e-6)
    assert agents(tracks)["speed"].tolist() == pytest.approx([7.46], abs=0.01)


def test_lanes_may_be_numbered_within_each_road():
    rows = [
        (road, lane, k, 100 * road + 10 * k * lane, 60 * road + lane)
        for road in range(3)
        for lane in (-1, 1)
        for k in range(10)
    ]
    assert roads_from(table("lanes.csv", "road_id,lane_id,order,x,y", rows)).lines.length.tolist() == [90] * 6
    with pytest.raises(UserError, match="lane -1 doubles back"):
        roads_from(table("other.csv", "street,lane_id,order,x,y", rows))


SUMO_NET = """<net version="1.16">
<edge id=":j_0" function="internal">
  <lane id=":j_0_0" index="0" speed="9" length="0.1" shape="40,-1.75 40,-1.75"/></edge>
<edge id=":j_1" function="internal"><lane id=":j_1_0" index="0" speed="6" length="7" shape="40,1.75 45,7"/></edge>
<edge id=":j_c0" function="crossing" crossingEdges="in">
  <lane id=":j_c0_0" index="0" allow="pedestrian" speed="1" length="8" width="4" shape="38,-4 38,4"/></edge>
<edge id="in" from="a" to="j">
  <lane id="in_0" index="0" allow="pedestrian" speed="2" length="80" shape="-40,-5 40,-5"/>
  <lane id="in_1" index="1" speed="13.89" length="80" shape="-40,-1.75 40,-1.75"/>
  <lane id="in_2" index="2" speed="13.89" length="80" shape="-40,1.75 40,1.75"/></edge>
<edge id="on" from="j" to="b"><lane id="on_0" index="0" speed="13.89" length="40" shape="40,-1.75 80,-1.75"/></edge>
<edge id="up" from="j" to="c">
  <lane id="up_0" index="0" allow="bicycle" speed="5" length="40" shape="45,7 45,47"/></edge>
<connection from="in" to="on" fromLane="1" toLane="0" via=":j_0_0" dir="s" state="M"/>
<connection from="in" to="up" fromLane="2" toLane="0" via=":j_1_0" dir="l" state="M"/>
<connection from=":j_0" to="on" fromLane="0" toLane="0" dir="s" state="M"/>
<connection from=":j_1" to="up" fromLane="0" toLane="0" dir="l" state="M"/>
</net>"""


def test_a_sumo_network_is_linked_through_its_junctions():
    roads = roads_from(put("road.net.xml", SUMO_NET))
    elements = roads.road_map.elements
    assert elements.ids.tolist() == [":j_1_0", "in_1", "in_2", "on_0", "up_0", ":j_c0_0"]
    assert roads.centres[1].tolist() == [[-40, -1.75], [40, -1.75]] and elements.speed_limit_m_s[1] == 13.89
    assert links(roads, Link.SUCCESSOR) == {("in_1", "on_0"), ("in_2", ":j_1_0"), (":j_1_0", "up_0")}
    assert (links(roads, Link.LEFT_NEIGHBOUR), links(roads, Link.RIGHT_NEIGHBOUR)) == (
        {("in_1", "in_2")},
        {("in_2", "in_1")},
    )
    assert elements.flags[0, [Flag.INTERSECTION, Flag.TURN_LEFT]].all() and elements.source_type[4] == "BIKE"
    assert elements.kind[5] == Element.CROSSING


@pytest.mark.parametrize(("package", "write"), [("pyproj", lanelet2), ("sumolib", lambda: put("a.net.xml", SUMO_NET))])
def test_a_missing_package_is_named(monkeypatch, package, write):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"pip install {package}.*lanecast\[maps\]"):
        roads_from(write())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('<osm><node id="1" lat="0" lon="0"/></osm>', "no lanelets"),
        (
            '<osm><node id="1" lat="0" lon="0"/><relation id="2"><tag k="type" v="lanelet"/></relation></osm>',
            "lacks its left",
        ),
        ("<osm><node", "truncated"),
        (SUMO_NET[:300], "truncated"),
    ],
)
def test_a_faulty_map_is_named_with_its_cause(content, cause):
    with pytest.raises(UserError, match=f"map.xml: .*{cause}"):
        roads_from(put("map.xml", content))
