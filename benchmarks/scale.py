"""The scripts themselves at 4,000 and 40,000 scenes: their time, and the private memory of their largest process.

The scenes are links to one corpus's raw files. The network is tiny, so that the machinery around it is what shows.
Memory is read from /proc, so this needs Linux.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.scenes import Corpus
from benchmarks.timing import show
from data.store import MANIFEST, Store
from utils.classes import ROOT
from utils.errors import UserError

SMALL, LARGE, OPENED = 4_000, 40_000, 200_000
_TINY = "net.d_embed=16 net.d_token=8 net.d_hidden=8 net.n_lanes=4 net.n_agents=2 net.n_propose=1 net.n_refine=0"


def private_mb(pid: int) -> float:
    """The most anonymous memory in this process or any below it. Mapped shards are shared, and do not count."""
    sizes = [0.0]
    with suppress(OSError):
        sizes += [int(kb) / 1024 for kb in re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())]
        sizes += [private_mb(int(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return max(sizes)


def measure(script: str, *flags: object) -> tuple[float, float]:
    started, peak_mb = time.perf_counter(), 0.0
    with subprocess.Popen(
        [sys.executable, ROOT / script, *map(str, flags), "--no_pbar"], stdout=subprocess.DEVNULL
    ) as job:
        while job.poll() is None:
            peak_mb = max(peak_mb, private_mb(job.pid))
            time.sleep(0.05)
    if job.returncode:
        raise UserError(f"{script} failed; its message is above.")
    return time.perf_counter() - started, peak_mb


def link_copies(corpus: Corpus, folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    for i in range(count):
        (folder / f"{i}.csv").symlink_to((corpus.raw.folder / corpus.raw.items[i % len(corpus.raw.items)]).resolve())


def run_scripts(corpus: Corpus, folder: Path, count: int, device: str) -> dict[str, tuple[float, float]]:
    link_copies(corpus, folder / "raw", count)
    reading = ("--data_dir", folder / "raw", "--mode", "train", "--map_dir", corpus.raw.map_dir, "--save_dir")
    common = ("--features_dir", folder, "--workers", 1, "--device", device)
    training = ("--adv_cfg_path", "config.lanecast_av1_cfg", "--train_epochs", 1, "--set", *_TINY.split())
    (folder / "val").symlink_to(corpus.store.folder)
    return {
        "preprocess, 1 worker": measure("preprocess.py", *reading, folder / "again", "--workers", 1),
        "preprocess, 2 workers": measure("preprocess.py", *reading, folder, "--workers", 2),
        "train an epoch": measure("train.py", *common, *training, "--output_dir", folder / "run"),
        "evaluate": measure(
            "eval.py",
            *common,
            "--mode",
            "train",
            "--model_path",
            folder / "run/last.tar",
            "--output_dir",
            folder / "eval",
        ),
    }


def open_large_store(store: Path, folder: Path) -> None:
    manifest, shards = json.loads((store / MANIFEST).read_bytes()), []
    folder.mkdir()
    for copy in range(OPENED // LARGE):
        shards += [shard | {"file": f"{copy}-{shard['file']}"} for shard in manifest["shards"]]
        for shard in manifest["shards"]:
            os.link(store / shard["file"], folder / f"{copy}-{shard['file']}")
    for city in manifest["cities"].values():
        os.link(store / city["file"], folder / city["file"])
    (folder / MANIFEST).write_text(json.dumps(manifest | {"shards": shards}))
    started = time.perf_counter()
    large = Store(folder)
    large.column("tokens"), large[len(large) - 1]
    show(
        f"open {len(large):,} scenes",
        f"{time.perf_counter() - started:.2f} s",
        "with every scene's size, and one scene",
    )


def run(corpora: dict[str, Corpus], device: str) -> None:
    if "av1" not in corpora:
        raise UserError("the scale rows need Argoverse 1 files, real or synthetic.")
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (run_scripts(corpora["av1"], Path(scratch, str(n)), n, device) for n in (SMALL, LARGE))
        for name in small:
            (small_s, small_mb), (large_s, large_mb) = small[name], large[name]
            figure = f"{large_s / small_s:.1f} x time, {large_mb / small_mb:.2f} x memory"
            show(
                f"10 x the scenes: {name}",
                figure,
                f"{small_s:.0f} to {large_s:.0f} s, {small_mb:.0f} to {large_mb:.0f} MB",
            )
        show(
            "two preprocessing workers",
            f"{large['preprocess, 1 worker'][0] / large['preprocess, 2 workers'][0]:.2f} x faster",
        )
        open_large_store(Path(scratch, str(LARGE), "train"), Path(scratch, "opened"))
