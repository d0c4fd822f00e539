"""The manual's `bash` and `python` blocks run, in order, on synthetic downloads. Its `sh` blocks are only parsed."""

import importlib
import os
import re
import shlex
from pathlib import Path

import pytest

from tests.support import EXPORTS_ANY_MODEL, ROOT, TINY, read_json, write_pedestrians
from utils import flags

MANUAL = ["data", "own_data", "configs", "batch", "training", "evaluation", "routecast", "library", "from_simpl"]
PAGES = ["README.md", *(f"docs/{name}.md" for name in MANUAL)]
ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(block):
    """Each script and its flags, without the launcher, which the tests of the scripts cover."""
    for script, rest in re.findall(r"python .*?(\w+)\.py (.*)", block.replace("\\\n", " ")):
        yield script, [os.path.expanduser(word) for word in shlex.split(rest.removesuffix("&"), comments=True)]


def shortened(words):
    """Flags that cut a training command down to one epoch, and our own models to a tiny size."""
    models = [model for model in ("routecast", "lanecast") if any(f"config.{model}_" in word for word in words)]
    return ["--train_epochs", "1", *(["--set", *TINY[models[0]]] if models else [])]


@pytest.mark.skipif(not EXPORTS_ANY_MODEL, reason="this PyTorch cannot export the manual's model")
def test_the_manual_runs_from_start_to_end(raw, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for number in "12":
        (tmp_path / f"argoverse{number}").symlink_to(raw / f"av{number}")
    write_pedestrians(tmp_path / "eth_ucy")
    names = {}
    for language, block in (block for page in PAGES for block in blocks(ROOT / page)):
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", block)):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, names)
        elif language == "bash":
            for script, words in commands(block):
                assert not importlib.import_module(script).main(words + (shortened(words) if script == "train" else []))
    assert all(Path(name).exists() for name in ("av1.h5", "multi.parquet", "routecast.onnx", "runs/damped/best.tar"))
    drones = read_json(Path("results/drones/metrics.json"))
    assert (drones["agents"], drones["k"]) == (30, 3) and Path("flight.png").exists()
    assert 0 <= read_json(Path("runs/within/metrics.jsonl"))["within_1m"] <= 1


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for language, block in blocks(page):
        for script, words in commands(block) if language in ("bash", "sh") else ():
            getattr(flags, f"{script}_flags")().parse_args(words)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or re.search(
            rf"^#+ {anchor.replace('-', '.')}$", path.read_text().replace("/", ""), re.MULTILINE | re.IGNORECASE
        )
