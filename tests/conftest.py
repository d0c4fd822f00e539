import gc
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import settings

import train
from data.readers.argoverse import find_splits
from data.store.writer import write_store
from data.synthetic import synthetic_splits, write_raw
from models.routecast.jit import without_loops
from tests.support import ROOT, TINY
from utils import files

SLOW_FILES = [
    "test_resume",
    "test_export",
    "test_every_model_in_use",
    "test_every_model",
    "test_train",
    "test_docs",
    "test_wheel",
    "test_eval",
]

# The record of the files that the user has named is the tests' own.
STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = STATE.name

# Exporting to ONNX makes millions of objects, and by default the collector would scan them all again and again.
gc.set_threshold(100_000, 50, 100)
settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("LANECAST_TEST_DATA", ROOT.parent / "shared")).resolve()
    if not (folder / "data" / "av2").is_dir():
        pytest.skip(f"no real Argoverse scenes in {folder}; LANECAST_TEST_DATA names their folder")
    return folder


@pytest.fixture(scope="session")
def real(shared, tmp_path_factory):
    """Feature directories of the real scenes, by data set."""
    folder = tmp_path_factory.mktemp("real")
    for data_ver in ("av1", "av2"):
        for split, source in find_splits(shared / "data" / data_ver, None, None).items():
            write_store(source, folder / data_ver / split)
    return folder


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    """Synthetic downloads, by data set: 12 train, 3 val and 3 test scenes."""
    folder = tmp_path_factory.mktemp("raw")
    for data_ver in ("av1", "av2"):
        write_raw(folder / data_ver, synthetic_splits(12, data_ver).values())
    return folder


@pytest.fixture(scope="session")
def features(tmp_path_factory):
    """Synthetic feature directories, by data set: 28 train, 7 val and 7 test scenes."""
    folder = tmp_path_factory.mktemp("features")
    for data_ver in ("av1", "av2"):
        for split, source in synthetic_splits(28, data_ver).items():
            write_store(source, folder / data_ver / split)
    return folder


@pytest.fixture(params=["synthetic", "real"])
def any_features(request):
    """Synthetic scenes, which any clone has, and then real ones, where they are at hand."""
    return request.getfixturevalue("features" if request.param == "synthetic" else "real")


@pytest.fixture(scope="session")
def trained(features, tmp_path_factory):
    """A briefly trained, tiny Routecast checkpoint, by data set."""
    folder = tmp_path_factory.mktemp("trained")
    for data_ver in ("av1", "av2"):
        flags = f"--adv_cfg_path config.routecast_{data_ver}_cfg --train_epochs 6 --val_interval 6 --train_batch_size 4"
        places = ["--features_dir", str(features / data_ver), "--output_dir", str(folder / data_ver)]
        train.main([*flags.split(), *places, "--device", "cpu", "--no_pbar", "--set", *TINY["routecast"]])
    return {data_ver: folder / data_ver / "last.tar" for data_ver in ("av1", "av2")}


@pytest.fixture(params=["loops", "tensors"])
def either_form(request):
    """Routecast's compiled loops, which a CPU takes, and then the tensor forms, which a GPU does."""
    with without_loops() if request.param == "tensors" else nullcontext():
        yield


@pytest.fixture(autouse=True)
def short_wait_for_locks(monkeypatch):
    monkeypatch.setattr(files, "LOCK_WAIT_S", 0.2)


@pytest.fixture
def no_figures(monkeypatch):
    """Validation draws none, which is quicker."""
    monkeypatch.setattr(train, "sample_figures", lambda *_: {})


def pytest_collection_modifyitems(items):
    """The slow files go first, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: [*SLOW_FILES, item.path.stem].index(item.path.stem))
