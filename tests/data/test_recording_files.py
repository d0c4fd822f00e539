"""Tables of tracks and files of lanes, as people save them."""

import pandas as pd
import pytest

from data.recordings import Recording
from data.road_map import Link
from data.spec import AV1
from tests.made_up_recordings import START_NS, drive, lanes, write_geojson
from tests.support import assert_same_scene
from utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = drive(hz=25)
CSV = ROWS.to_csv(index=False)
_NS = (ROWS["time"] * 1e9).round().astype("int64")
_DATES = pd.Timestamp("2024-05-31 14:02:07", tz="Europe/Paris") + pd.to_timedelta(_NS)


def read(folder, content, lanes=(), **options):
    path = folder / "drive.csv"
    content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Recording.from_path(path, lanes, **options)


def assert_is_the_drive(recording):
    ours, expected = (one.windows(AV1).scene(20) for one in (recording, Recording.from_dataframe(ROWS)))
    assert_same_scene(ours, expected, atol=1e-4)


def with_clock(name, values):
    return ROWS.drop(columns="time").assign(**{name: values})


SAVED = {
    "Excel": ("\ufeff" + CSV.replace("\n", "\r\n")),
    "UTF-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "decimal commas": ROWS.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": ROWS.to_csv(index=False, decimal=","),
    "grouped digits": ROWS.assign(x=ROWS["x"].map("{:,.6f}".format)),
    "spaces": CSV.replace(",", "  "),
    "a title, and empty lines": "Export of Monday\n\n" + CSV.replace("\n", "\n\n"),
    "comments, and Excel's line": "sep=,\n# Exported: 2024-05-31\n" + CSV,
    "a cell of two lines": ROWS.assign(type=ROWS["type"] + "\n"),
    "two files joined": CSV + CSV,
    "a true minus sign": ROWS.assign(time=ROWS["time"] - 9).to_csv(index=False).replace("-", "−"),
    "an id that is once in capitals": CSV.replace("ego", "EGO", 1),
    "shuffled": ROWS.sample(frac=1, random_state=0).iloc[:, ::-1],
    "other names": ROWS.set_axis(["Track ID", "Time (s)", "X [m]", "Y [m]", "Class"], axis=1),
    "feet": ROWS.assign(x=ROWS["x"] / 0.3048, y=ROWS["y"] / 0.3048).rename(columns={"x": "x_ft", "y": "y_ft"}),
    "nanoseconds": with_clock("timestamp", START_NS + _NS),
    "microseconds": with_clock("timestamp", (START_NS + _NS) // 1000),
    "milliseconds": with_clock("t", _NS // 10**6),
    "seconds since 1970": with_clock("stamp", 1.7e9 + ROWS["time"]),
    "dates": with_clock("datetime", _DATES),
    "times of day": with_clock("time", _DATES.dt.strftime("%H:%M:%S.%f")),
    "past midnight": with_clock("time", (_DATES + pd.Timedelta("9:57:50")).dt.strftime("%H:%M:%S.%f")),
    "the day first": with_clock("time", _DATES.dt.strftime("%d/%m/%Y %H:%M:%S.%f")),
    "the month first": with_clock("time", _DATES.dt.strftime("%m/%d/%Y %I:%M:%S.%f %p")),
    "a month's name": with_clock("time", _DATES.dt.strftime("%d %b %Y %H:%M:%S,%f")),
    "a date that may be either": with_clock("time", _DATES.dt.strftime("03.04.%Y %H:%M:%S.%f")),
    "one that midnight settles": with_clock(
        "time", (_DATES + pd.Timedelta("2 days 9:57:50")).dt.strftime("%d/%m/%y %X.%f")
    ),
    "a row of units": CSV.replace("\n", "\n-,[s],[m],[m],-\n", 1),
    "a row of other units": ROWS.assign(time=_NS / 1e6, x=ROWS["x"] / 0.3048, y=ROWS["y"] / 0.3048)
    .to_csv(index=False)
    .replace("\n", "\n,ms,ft,ft,\n", 1),
    "Windows' encoding": ("Straße Süd\n" + CSV.upper().replace("EGO", "ego").replace("CAR", "car")).encode("cp1252"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_saved_another_way_gives_the_same_scene(tmp_path, way):
    assert_is_the_drive(read(tmp_path, SAVED[way]))


def test_parquet_keeps_its_index_and_its_types(tmp_path):
    rows = with_clock("time", _DATES).astype({"type": "category"}).set_index(["time", "track_id"])
    rows.to_parquet(tmp_path / "drive.parquet")
    assert_is_the_drive(Recording.from_path(tmp_path / "drive.parquet"))


def test_frames_need_their_rate(tmp_path):
    rows = with_clock("frame", _NS // 40_000_000)
    with pytest.raises(UserError, match="counts frames"):
        read(tmp_path, rows)
    assert_is_the_drive(read(tmp_path, rows, clock_hz=25))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty|no header"),
        (CSV.partition("\n")[0], "no rows"),
        (CSV.partition("\n")[2], "no header"),
        (ROWS.drop(columns="y"), "no column for y"),
        (ROWS.assign(position_x=0), "position_x"),
        (CSV + "ego,8.0,583", "line 530: y is empty"),
        (CSV + "ego,8.0,far,1,car", "line 530: x is 'far'"),
        (CSV + "ego,8,5,583000,5,4507000,5,car", "line 530"),
        (CSV + "ego,0.0,583001,4507000,car", "track ego at 0 s from the start has two different rows"),
        (ROWS.assign(x=-73.99 + ROWS["time"] / 1e4, y=40.7), "longitudes and latitudes"),
        (ROWS.assign(scene_id=ROWS["time"] > 3), "holds 2 recordings"),
        (with_clock("time", _NS // 40_000_000), "seconds or frames"),
        (with_clock("time", _DATES.dt.strftime("31/31/%Y %H:%M:%S.%f")), "not as in 2024-05-31"),
        (CSV.replace("\n", "\n-,s,px,px,-\n", 1), "'px' is no unit"),
        (ROWS.rename(columns={"x": "x_ft"}), "only one of x_ft and y has a unit"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_faulty_table_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=rf"drive\.csv.*({cause})"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        (ROWS.replace({"Truck": "hovercraft"}), "'hovercraft' counts as vehicle"),
        (ROWS.assign(heading=359.0), "taken to be in degrees"),
        (ROWS.assign(heading=90.0), "headings point off"),
        (ROWS.assign(length=60.0, width=170.0), "sizes are not used"),
    ],
    ids=range(4),
)
@pytest.mark.filterwarnings("default::UserWarning")
def test_nothing_is_guessed_or_left_out_in_silence(tmp_path, rows, note):
    with pytest.warns(UserWarning, match=note):
        read(tmp_path, rows)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": "eks=x"}, "eks is nothing that a column holds"),
        ({"columns": "heading=bearing"}, "no column bearing"),
        ({"columns": "heading=17"}, "no column 17"),
        ({"columns": "x=x:furlong y=y:furlong"}, "'furlong' is no unit"),
        ({"columns": "x"}, "'x' is no pair"),
        ({"types": "Truck=lory"}, "lory is no type"),
        ({"clock_hz": 0}, "must be above 0"),
        ({"columns": "time=time:s", "clock_hz": 25}, "counts 1 a second, and --clock_hz says 25"),
    ],
)
def test_a_faulty_option_is_named(tmp_path, options, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, CSV, **options)


def test_a_long_file_is_read_in_chunks_and_keeps_its_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("data.readers.tables._CHUNK_CELLS", 600)
    assert_is_the_drive(read(tmp_path, SAVED["decimal commas"]))
    assert_is_the_drive(read(tmp_path, SAVED["two files joined"]))
    with pytest.raises(UserError, match="line 530: x is 'far'"):
        read(tmp_path, CSV + "ego,8.0,far,1,car")


def successors(recording):
    road_map = recording.roads.road_map
    links, ids = road_map.links, road_map.elements.ids
    chosen = links.kind == Link.SUCCESSOR
    return set(zip(ids[links.element[chosen]], ids[links.other[chosen]], strict=True))


def test_links_are_inferred_where_none_are_given(tmp_path):
    assert successors(read(tmp_path, CSV, write_geojson(tmp_path / "l.geojson"))) == {("a", "b"), ("a", "turn")}
    given = write_geojson(tmp_path / "l.geojson", a={"successors": ["b"]}, b={"successors": "back"})
    assert successors(read(tmp_path, CSV, given)) == {("a", "b"), ("b", "back")}


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}])
def test_a_table_of_lanes_gives_the_same_scene_as_geojson(tmp_path, options):
    points = [(name, order, *xy) for name, line in lanes().items() for order, xy in reversed(list(enumerate(line)))]
    pd.DataFrame(points, columns=["lane_id", "order", "x", "y"]).to_csv(tmp_path / "l.csv", index=False, **options)
    files = tmp_path / "l.csv", write_geojson(tmp_path / "l.geojson")
    ours, expected = (read(tmp_path, CSV, path).windows(AV1).scene(20) for path in files)
    assert len(ours.lanes.links) > 10
    assert_same_scene(ours, expected)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("l.geojson", '{"type": "FeatureCollection", "feat', r"l\.geojson: truncated"),
        ("l.geojson", '{"type": "Point", "coordinates": [1, 2]}', r"l\.geojson: it has no lanes; 1 Point"),
        ("l.csv", "lane_id,x,y\na,583000,4507000\n", r"l\.csv: lane a must have two or more points"),
        ("l.csv", "lane_id,x,y\na,0,0\na,50,0\na,0,3\na,50,3\n", "lane a doubles back"),
        ("l.csv", "lane_id,x,y\na,0,0\na,50,0\n", "m from the lanes"),
    ],
)
def test_faulty_lanes_are_named_with_their_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path, CSV, tmp_path / name)
