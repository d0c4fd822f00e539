"""The manual's `bash` and `python` blocks run, in order, on synthetic downloads. Its `sh` blocks are only parsed."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import train
from data.store import Store
from tests.made_up_nuscenes import write_download
from tests.made_up_recordings import drive, write_geojson
from tests.made_up_waymo import write_waymo
from tests.support import EXPORTS_ANY_MODEL, ROOT, TINY, public_names, read_json, write_drone_videos, write_pedestrians

MANUAL = ["data", "configs", "training", "own_data", "evaluation", "routecast", "library"]
PAGES = ["README.md", *(f"docs/{name}.md" for name in MANUAL)]
ALL_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(block):
    """Each script and its flags, without the launcher, which the tests of the scripts cover."""
    for script, rest in re.findall(r"python .*?(\w+)\.py (.*)", block.replace("\\\n", " ")):
        yield script, [os.path.expanduser(word) for word in shlex.split(rest.removesuffix("&"), comments=True)]


def expanded_commands(block):
    """Each script and its flags, after a real shell has run the block's loops and patterns. No program starts."""
    note_python = r"""PATH=; python() { printf '%s\0' "$@"; echo; }"""
    printed = subprocess.check_output([shutil.which("bash"), "-ec", f"{note_python}\n{block}"], text=True)
    for line in printed.splitlines():
        words = line.split("\0")[:-1]
        script = next(place for place, word in enumerate(words) if word.endswith(".py"))
        yield words[script].removesuffix(".py"), words[script + 1 :]


def shortened(words):
    """Flags that cut a training command down to one epoch, and our own models to a tiny size."""
    config = words[words.index("--adv_cfg_path") + 1] if "--adv_cfg_path" in words else ""
    models = [model for model in ("routecast", "lanecast") if f"{model}_" in config]
    return ["--train_epochs", "1", *(["--set", *TINY[models[0]]] if models else [])]


def run_blocks(text):
    names = {}
    for language, block in blocks(text):
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", block)):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, names)
        elif language == "bash":
            for script, words in expanded_commands(block):
                more = shortened(words) if script in ("train", "sweep") else []
                assert not importlib.import_module(script).main(words + more)


def test_an_idea_becomes_a_table_over_three_seeds_and_a_figure(features, tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    Path("features").symlink_to(features)
    run_blocks((ROOT / "docs" / "evaluation.md").read_text().partition("## From an idea to a paper")[2])
    rows = [line.split(" & ") for line in Path("table.tex").read_text().splitlines() if " & " in line]
    assert [row[:2] for row in rows[1:3]] == [["Routecast", "3"], ["with noise", "3"]]
    errors = [
        [read_json(path)["minfde_k"] for path in Path().glob(f"results/noise{m}-*/metrics.json")] for m in (0, 0.05)
    ]
    assert len({*errors[0], *errors[1]}) == 6  # both the seed and the idea have an effect
    for row, of_seeds in zip(rows[1:3], errors, strict=True):
        assert f"{sum(of_seeds) / 3:.3f}" in row[3]
    (figure,) = Path().glob("figure-01-*.pdf")
    assert figure.stem.removeprefix("figure-01-") in Store("features/av1/val").positions


def test_masked_pre_training_leads_to_fine_tuning(features, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("features").symlink_to(features)
    run_blocks((ROOT / "docs" / "training.md").read_text().partition("## Pre-training")[2].partition("\n## ")[0])
    assert read_json(Path("runs/masked/metrics.jsonl")).keys() == {"epoch", "step", "recon", "loss"}
    afresh = re.findall(r"^    (\w+)\.", capsys.readouterr().out, re.MULTILINE)
    assert set(afresh) == {"head", "restore"} and Path("runs/from_masked/best.tar").exists()


@pytest.mark.slow
@pytest.mark.skipif(not EXPORTS_ANY_MODEL, reason="this PyTorch cannot export the manual's model")
def test_the_manual_runs_from_start_to_end(raw, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for number in "12":
        (tmp_path / f"argoverse{number}").symlink_to(raw / f"av{number}")
    write_pedestrians(tmp_path / "eth_ucy")
    write_waymo(tmp_path / "waymo")
    write_download(tmp_path / "nuscenes")
    write_drone_videos(tmp_path / "sdd", [(12 * step, 1, step, 0) for step in range(20)])
    drive(hz=25, seconds=13).to_csv("drive.csv", index=False)
    write_geojson(tmp_path / "roads.geojson")
    run_blocks("".join((ROOT / page).read_text() for page in PAGES))
    assert Path("waymo.tar.gz").exists() and list(Store("features/drive/val").positions) == ["drive-49", "drive-69"]
    assert all(Path(name).exists() for name in ("av1.h5", "multi.parquet", "routecast.onnx", "runs/damped/best.tar"))
    drones = read_json(Path("results/drones/metrics.json"))
    assert (drones["agents"], drones["k"]) == (30, 3) and Path("flight.png").exists()
    assert 0 <= read_json(Path("runs/within/metrics.jsonl"))["within_1m"] <= 1


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for language, block in blocks(page.read_text()):
        for script, words in {"bash": expanded_commands, "sh": commands}.get(language, lambda _: ())(block):
            _, others = importlib.import_module(script).build_parser().parse_known_args(words)
            assert not others or (script == "sweep" and train.build_parser().parse_args(others))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or re.search(
            rf"^#+ {anchor.replace('-', '.')}$", path.read_text().replace("/", ""), re.MULTILINE | re.IGNORECASE
        )


def test_every_public_name_imports_from_a_clone():
    assert not [(module, name) for module, name in public_names() if not hasattr(importlib.import_module(module), name)]


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_every_source_file_that_a_page_names_exists(page):
    named = re.findall(
        r"`((?:benchmarks|config|data|evaluation|loader|models|tests|utils)/[\w/]*(?:\.py)?)`", page.read_text()
    )
    test_data = {"data/av1", "data/av2", "data/av2_sensor", "data/eth_ucy", "data/waymo_made_up"}
    assert not [path for path in named if not (ROOT / path).exists() and path not in test_data]
