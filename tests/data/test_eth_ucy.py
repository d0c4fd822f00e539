import shutil

import numpy as np
import pandas as pd
import pytest

import preprocess
import train
import visualize
from data.readers.eth_ucy import STANDARD_ROWS, TEST_RECORDINGS, EthUcyDownload, read_rows
from data.spec import ETH_UCY
from data.store import Store
from evaluation.forecast import Forecast
from evaluation.scores import Scores
from evaluation.truth import Truth, truth_of
from tests.support import TINY, evaluate, predictor_for, read_json, write_pedestrians
from utils.errors import UserError

# People in test, train and val; then the ADE and FDE of repeating the last step. By convention and fold.
BENCHMARK = {
    ("A", "eth"): (364, 30307, 5422, 1.0755, 2.2819),
    ("A", "hotel"): (1197, 29676, 5203, 0.3194, 0.6142),
    ("A", "univ"): (24334, 9874, 2800, 0.5242, 1.1651),
    ("A", "zara1"): (2356, 28577, 5184, 0.4272, 0.9524),
    ("A", "zara2"): (5910, 26076, 4262, 0.3239, 0.7244),
    ("B", "eth"): (181, 29809, 5349, 0.9954, 2.2344),
    ("B", "hotel"): (1053, 29152, 5136, 0.3227, 0.6169),
    ("B", "univ"): (24334, 9231, 2708, 0.5242, 1.1651),
    ("B", "zara1"): (2253, 28010, 5118, 0.4313, 0.9604),
    ("B", "zara2"): (5833, 25507, 4173, 0.3257, 0.7284),
}


def run(*flags):
    return preprocess.main([*map(str, flags), "--no_pbar", "--workers", "1"])


def stores(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*/[!.]*")}


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    return write_pedestrians(tmp_path_factory.mktemp("pedestrians"))


@pytest.fixture(scope="module")
def folds(download, tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    run("--data_dir", download, "--save_dir", folder)
    return folder


@pytest.mark.slow
def test_the_benchmarks_counts_and_baseline_for_every_fold_and_convention(shared):
    """A window is the same scene in every fold and convention, so each is read and predicted once."""
    root, predictor = shared / "data" / "eth_ucy", predictor_for("constant_velocity", "eth_ucy")
    sources = {convention: EthUcyDownload(ETH_UCY, root, convention=convention).sources() for convention in "AB"}
    readers = {item: source.reader() for source in sources["A"].values() for item in source.items}
    scenes = {item: reader.read(item) for item, reader in readers.items()}
    truths = {item: truth_of(scene, "scored") for item, scene in scenes.items()}
    for (convention, fold), expected in BENCHMARK.items():
        splits = [sources[convention][f"{fold}/{split}"] for split in ("test", "train", "val")]
        assert [sum(len(truths[item].xy) for item in split.items) for split in splits] == list(expected[:3])
        assert not splits[0].notes
        scores = Scores(ETH_UCY, joint=False, k=1)
        for forecast in predictor.predict_batch([scenes[item] for item in splits[0].items], "scored"):
            scores.add(truths[forecast.scene_id], forecast)
        assert [scores.values()[name] for name in ("minade_k", "minfde_k")] == pytest.approx(expected[3:], abs=5e-5)


def test_a_fold_trains_and_is_scored_on_all_its_people_with_separate_minima(folds, tmp_path, capsys):
    data = ["--features_dir", str(folds / "hotel")]
    flags = ["--adv_cfg_path", "config.lanecast_eth_ucy_cfg", "--train_epochs", "1", "--set", *TINY["lanecast"]]
    train.main([*flags, *data, "--output_dir", str(tmp_path / "run"), "--device", "cpu", "--no_pbar"])
    metrics = evaluate(tmp_path, "--model_path", tmp_path / "run" / "best.tar", *data, "--mode", "test")
    rows, modes = pd.read_csv(tmp_path / "scenes.csv"), pd.read_parquet(tmp_path / "predictions.parquet")
    assert metrics["k"] == 20 and metrics["scenes"] < metrics["agents"] == len(rows) == len(modes) / 20
    assert metrics["minade_k"] == metrics["lowest_ade_k"] == pytest.approx(rows["minade_k"].mean())
    report = read_json(tmp_path / "report.json")
    assert report["data_set"]["variant"] == "fold hotel, convention A" and "not comparable" in report["notes"][0]

    file = ["--predictions", tmp_path / "predictions.parquet", *data, "--mode", "test"]
    best_one = evaluate(tmp_path / "one", *file, "--top_k", 1)
    assert best_one["k"] == 1 and best_one["minfde_k"] == pytest.approx(metrics["minfde_1"])
    visualize.main([*map(str, file), "--worst", "1", "--output", str(tmp_path / "worst.svg")])
    figure = next(tmp_path.glob("worst*.svg")).read_text()
    assert ">pedestrian<" in figure and ">lane<" not in figure
    with pytest.raises(UserError, match="eth_ucy has no submission format"):
        evaluate(tmp_path / "no", *file, "--submission", tmp_path / "entry.parquet")


def test_convention_b_drops_lone_windows_and_never_replaces_a(download, folds, tmp_path):
    run("--data_dir", download, "--save_dir", tmp_path, "--convention", "B", "--mode", "test")
    a, b = (Store(folder / "eth" / "test") for folder in (folds, tmp_path))
    people = {scene_id: len(truth_of(a.find(scene_id), "scored").xy) for scene_id in a.positions}
    assert list(b.positions) == [name for name, count in people.items() if count > 1] and 0 < len(b) < len(a)
    with pytest.raises(UserError, match="convention A.*would replace"):
        run("--data_dir", download, "--save_dir", folds, "--convention", "B")
    with pytest.raises(UserError, match="holds eth, hotel, univ, zara1, zara2. Give one of those"):
        Store(folds / "test")


@pytest.mark.parametrize("with_whole_files", [True, False])
def test_the_usual_download_gives_the_same_stores(download, folds, tmp_path, with_whole_files):
    for fold, tested in TEST_RECORDINGS.items():
        for name in STANDARD_ROWS:
            lines = (download / f"{name}.txt").read_text().splitlines(keepends=True)
            parts = {f"train/{name}_train": lines[:99], f"val/{name}_val": lines[99:]}
            for part, content in ({f"test/{name}": lines} if name in tested else parts).items():
                (path := tmp_path / "raw" / fold / f"{part}.txt").parent.mkdir(parents=True, exist_ok=True)
                path.write_text("".join(content))
    if with_whole_files:
        shutil.copytree(download, tmp_path / "raw" / "raw" / "all_data")
    run("--data_dir", tmp_path / "raw", "--save_dir", tmp_path / "features")
    assert stores(tmp_path / "features") == stores(folds) != {}


def test_a_missing_file_and_copies_that_differ_are_named(download, tmp_path):
    raw = shutil.copytree(download, tmp_path / "raw")
    (raw / "copy").mkdir()
    (raw / "uni_examples.txt").rename(raw / "copy" / "biwi_eth.txt")
    with pytest.raises(UserError, match="biwi_eth.txt should be copies, but their rows differ"):
        run("--data_dir", raw, "--save_dir", tmp_path)
    shutil.rmtree(raw / "copy")
    with pytest.raises(UserError, match="lacks uni_examples.txt"):
        run("--data_dir", raw, "--save_dir", tmp_path)


SAVED_AGAIN = {
    "spaces": lambda f: f.to_csv(sep=" ", header=False, index=False),
    "aligned": lambda f: f.to_string(header=False, index=False),
    "commas": lambda f: f.to_csv(header=False, index=False),
    "commas and spaces": lambda f: f.to_csv(header=False, index=False).replace(",", ", "),
    "CRLF and a mark": lambda f: "\ufeff" + f.to_csv(sep="\t", header=False, index=False, lineterminator="\r\n"),
    "780.0": lambda f: f.astype(float).to_csv(sep="\t", header=False, index=False),
    "scientific": lambda f: f.astype(float).to_csv(sep=" ", header=False, index=False, float_format="%.18e"),
    "header": lambda f: f.to_csv(index=False, header=["Frame ID", "ped_id", "pos_x", "pos_y"]),
    "header as a comment": lambda f: "# frame id x y\n" + f.to_csv(sep=" ", header=False, index=False),
    "header of other words": lambda f: f.to_csv(index=False, header=["Bild", "Nummer", "X", "Y"]),
    "numbered header": lambda f: f.to_csv(index=False, header=[0, 1, 2, 3]),
    "other order": lambda f: f[["y", "id", "x", "frame"]].to_csv(index=False),
    "index column": lambda f: f.to_csv(),
    "780,0 without a header": lambda f: f.astype(float).to_csv(sep=";", decimal=",", header=False, index=False),
    "decimal commas": lambda f: f.to_csv(sep=";", decimal=",", index=False),
    "quotes, a title and blank rows": lambda f: "ETH, exported\n\n" + f.to_csv(index=False, quoting=1) + "\n,,,\n",
    "shuffled and repeated": lambda f: pd.concat([f, f[:9]]).sample(frac=1, random_state=0).to_csv(index=False),
}
BROKEN = {
    "the file is empty": lambda f: "",
    "no rows": lambda f: f[:0].to_csv(index=False),
    "line 3 has 3 values": lambda f: f.assign(x=f.x.mask(f.index == 1)).to_csv(index=False),
    "line 2: '#N/A' is not a finite": lambda f: f.assign(frame=f.frame.mask(f.index == 0)).to_csv(na_rep="#N/A"),
    "line 1 has 3 values": lambda f: "770,1,2.5\n" + f.to_csv(header=False, index=False),
    "line 1: '#REF!'": lambda f: "#REF!,#REF!,#REF!,#REF!\n" + f.to_csv(header=False, index=False),
    "'inf' is not a finite": lambda f: f.assign(y=np.inf).to_csv(index=False),
    "line 1 has 5 values": lambda f: f.to_csv(header=False),
    "not a whole number": lambda f: f[["x", "y", "frame", "id"]].to_csv(header=False, index=False),
    "Name the columns": lambda f: f[["x", "y", "frame", "id"]].to_csv(header=["x", "y", "a", "b"], index=False),
    "two positions for person": lambda f: pd.concat([f, f[:1].assign(x=0)]).to_csv(index=False),
    "original with a row every 6": lambda f: f.assign(frame=f.frame // 10 * 6).to_csv(index=False),
}


@pytest.fixture
def save(download, tmp_path):
    table = pd.read_csv(download / "biwi_eth.txt", sep="\t", names=["frame", "id", "x", "y"])

    def saved(way):
        (tmp_path / "biwi_eth.txt").write_bytes(way(table).encode())
        return tmp_path / "biwi_eth.txt"

    return saved


@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_a_file_saved_another_way_has_the_same_rows(download, save, way):
    assert read_rows(save(SAVED_AGAIN[way])).equals(read_rows(download / "biwi_eth.txt"))


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_named_with_its_cause(save, cause):
    with pytest.raises(UserError, match=f"biwi_eth.txt: .*{cause}"):
        read_rows(save(BROKEN[cause]))


def test_agentformers_17_columns_give_the_same_scenes_and_stars_layout_is_named(tmp_path):
    for layout in ("wide", "transposed"):
        for path in write_pedestrians(tmp_path / "plain").iterdir():
            frame, person, x, y = np.loadtxt(path).T
            (tmp_path / layout / path.stem).mkdir(parents=True)
            if layout == "transposed":
                np.savetxt(tmp_path / layout / path.stem / "true_pos_.csv", [frame, person, x, y], delimiter=",")
                continue
            cells = zip(frame / 10, person, x, y, strict=True)
            rows = [f"{step} {who} Pedestrian {'-1.0 ' * 10}{x} -1.0 {y} -1.0\n" for step, who, x, y in cells]
            (tmp_path / layout / path.stem / path.name).write_text("".join(rows))
    for layout in ("plain", "wide"):
        assert run("--data_dir", tmp_path / layout, "--mode", "test", "--save_dir", tmp_path / f"from_{layout}") == 0
    assert stores(tmp_path / "from_wide") == stores(tmp_path / "from_plain") != {}
    with pytest.raises(UserError, match="STAR.*transposed.*Its ETH is another version"):
        run("--data_dir", tmp_path / "transposed", "--save_dir", tmp_path / "refused")


def test_by_social_gans_rule_one_sample_serves_a_whole_window():
    def window(errors_m):
        """Each person's error at each step of each sample."""
        people, xy = len(errors_m), np.stack([errors_m, np.zeros_like(errors_m)], -1)
        ids, role = list("abc"[:people]), np.minimum(range(people), 1)
        truth = Truth("", ids, np.ones(people, int), role, np.zeros((people, 12, 2)), np.ones((people, 12), bool))
        return truth, Forecast("", ids, xy, np.full((people, 2), 0.5))

    scores = Scores(ETH_UCY, joint=True)
    scores.add(*window([[[1.0] * 12, [0.0] * 11 + [2.4]], [[0.0] * 12, [0.3] * 12]]))
    keys = ("window_minade", "window_minfde", "minade_k", "minfde_k")
    assert [scores.values()[key] for key in keys] == pytest.approx([0.25, 0.5, 0.1, 0.5])
    scores.add(*window([[[4.0] * 12, [7.0] * 12]]))
    assert scores.values()["window_minade"] == pytest.approx((0.25 * 2 + 4) / 3)  # a mean over people, not windows
