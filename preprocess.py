"""Read a data set's raw files, long recordings or synthetic scenes into a feature store."""

from argparse import ArgumentParser
from pathlib import Path

from utils.flags import SPLITS, add_recording_flags, at_least, new_parser, share


def build_parser() -> ArgumentParser:
    parser = new_parser(
        "Read a public data set, recordings or your own data into a feature store. If stopped, it can go on.",
        "python preprocess.py --data_dir ~/argoverse2 --save_dir features/av2",
        "python preprocess.py --tracks drive.csv --lanes roads.geojson --data_ver av2 --mode val --save_dir own",
    )
    group = parser.add_argument_group("input")
    source = group.add_mutually_exclusive_group(required=True).add_argument
    source("--data_dir", type=Path, metavar="RAW", help="the download's root, or with --mode one split's folder")
    source("--tracks", nargs="+", default=[], type=Path, metavar="FILE", help="recordings: CSV, Parquet or SUMO's XML")
    source("--synthetic", type=at_least(1), metavar="N", help="generate N train scenes, and N/4 for val and test")
    add = group.add_argument
    add("--data_ver", metavar="NAME", help="a shipped one's, such as av2, or your file.py:SPEC; default: by the files")
    add("--convention", metavar="NAME", help="ETH/UCY: A (the default) or B; Waymo: marginal or interactive")
    add("--mode", choices=SPLITS, help="only this split; default: every one found")
    add("--map_dir", type=Path, metavar="DIR", help="Argoverse 1's map_files or nuScenes' expansion, if moved")
    add("--small", action="store_true", help="only the first 1,024 scenes of each split")
    add("--set_aside", type=share, metavar="SHARE", help="read train alone, and write this share of it as val")
    add("--skip_bad", action="store_true", help="accept a store without the broken scenes")
    add = add_recording_flags(parser, "cut a scene every N steps; default: one a second")
    add("--join", action="store_true", help="all the files of --tracks are one recording")
    add = parser.add_argument_group("synthetic scenes").add_argument
    add("--seed", type=at_least(0), default=0, help="default: %(default)s")
    add("--raw", action="store_true", help="write them as raw Argoverse files, not as features")
    add = parser.add_argument_group("output").add_argument
    add("--save_dir", type=Path, required=True, metavar="DIR", help="gets a folder for each split")
    add("--overwrite", action="store_true", help="read every scene again, and replace whatever scenes are there")
    add("--workers", type=at_least(0), metavar="N", help="processes; default: one a core")
    add("--no_pbar", action="store_true", help="no progress bars")
    return parser


if __name__ == "__main__":
    build_parser().parse_args()  # --help and typing mistakes answer before the slow imports

import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import cast

from joblib import cpu_count

from data.readers.source import (
    SENSOR_LOG_FILES,
    SomeScenes,
    Source,
    first_files,
    named_spec,
    reader_of,
    recognise,
    set_aside,
    split_folders,
)
from data.spec import AV2, SPECS, find_spec, steps_in
from data.store import SMALL_SCENES
from data.store.writer import check_folder, write_store
from data.synthetic import Synthetic, synthetic_splits
from utils.errors import UserError, run_script, some

DEFAULT_STRIDE_S = 1.0


def synthetic_sources(args: Namespace) -> dict[str, Synthetic]:
    whole = _synthetic_splits(args, args.synthetic)
    if not args.small:
        return whole
    small = _synthetic_splits(args, min(args.synthetic, SMALL_SCENES))
    return {split: cast(Synthetic, SomeScenes(whole[split], small[split].items)) for split in whole}


def _synthetic_splits(args: Namespace, count: int) -> dict[str, Synthetic]:
    data_ver = named_spec(args.data_ver or "av1")
    if args.mode:
        return {args.mode: Synthetic(count, args.mode, data_ver, args.seed)}
    return synthetic_splits(count, data_ver, args.seed)


def raw_sources(args: Namespace) -> Mapping[str, Source]:
    sources = recording_sources(args) if has_recordings(args) else download_sources(args)
    if args.small:
        return {name: SomeScenes(source, source.items[:SMALL_SCENES]) for name, source in sources.items()}
    return sources


def has_recordings(args: Namespace) -> bool:
    """Whether the input is recordings. Sensor logs are known by their files, unless a user's reader is named."""
    if args.data_dir is None:
        return bool(args.tracks)
    is_shipped = args.data_ver is None or args.data_ver in SPECS
    return (is_shipped or bool(args.stride)) and any(
        file.name in SENSOR_LOG_FILES for file in first_files(args.data_dir)
    )


def recording_sources(args: Namespace) -> Mapping[str, Source]:
    from data.recordings.layouts import Layout
    from data.recordings.sensor_logs import logs_in
    from data.recordings.split import RecordingSplit

    if args.tracks and not (args.mode and args.data_ver):
        raise UserError("--tracks needs --mode, for the split to write, and --data_ver, for the rate and the horizons.")
    spec = named_spec(args.data_ver or AV2.name)
    stride = args.stride or steps_in(DEFAULT_STRIDE_S, spec.step_s)
    if args.tracks:
        given = Layout.given(args.columns, args.types, args.clock_hz)
        source = RecordingSplit(args.tracks, spec, stride, args.lanes, given, args.join)
        for line in source.reading:
            print(line)
        return {args.mode: source}
    logs = {split: list(logs_in(folder)) for split, folder in split_folders(args.data_dir, args.mode).items()}
    if empty := [split for split, folders in logs.items() if not folders]:
        raise UserError(f"the {some(empty)} split of {args.data_dir} holds no sensor logs. Choose a split with --mode.")
    return {split: RecordingSplit(folders, spec, stride) for split, folders in logs.items()}


def download_sources(args: Namespace) -> Mapping[str, Source]:
    spec = named_spec(args.data_ver) if args.data_ver else recognise(args.data_dir)
    download = reader_of(spec)
    if args.convention not in (None, *download.conventions):
        choices = f"Choose from: {some(download.conventions)}." if download.conventions else "Leave it out."
        raise UserError(f"--convention {args.convention} is not one of this data set's. {choices}")
    sources = download(spec, args.data_dir, args.mode, args.map_dir, args.convention).sources()
    for source in sources.values():
        found = find_spec(source.data_ver).name
        if args.data_ver and found != spec.name:
            raise UserError(f"{args.data_dir} holds {found} files, not {spec.name}. Leave out --data_ver.")
    return sources


def write_raw_files(args: Namespace) -> None:
    from data.synthetic import write_raw

    if not args.synthetic or (args.save_dir.is_dir() and any(args.save_dir.iterdir())):
        raise UserError("--raw needs --synthetic N, and a --save_dir that is new or empty.")
    write_raw(args.save_dir, synthetic_sources(args).values())


def refuse_idle_flags(args: Namespace) -> None:
    if args.synthetic and args.convention:
        raise UserError("--convention is for --data_dir, not for --synthetic.")
    if args.raw and args.set_aside:
        raise UserError("--set_aside writes features, so it takes no --raw.")
    if (args.lanes or args.columns or args.types or args.clock_hz or args.join) and not args.tracks:
        raise UserError("--lanes, --columns, --types, --clock_hz and --join are for --tracks.")
    if args.stride and not has_recordings(args):
        raise UserError("--stride is for recordings: --tracks, or a --data_dir of Argoverse 2 sensor logs.")
    if (args.convention or args.map_dir) and has_recordings(args):
        raise UserError("recordings take no --convention or --map_dir. The lanes of --tracks are named with --lanes.")


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    refuse_idle_flags(args)
    if args.raw:
        write_raw_files(args)
        return 0
    sources = synthetic_sources(args) if args.synthetic else raw_sources(args)
    workers = cpu_count() if args.workers is None else args.workers
    if args.set_aside:
        if "train" not in sources:
            raise UserError(f"--set_aside divides a split named train, and there is only {some(sources)}.")
        sources = set_aside(sources["train"], args.set_aside, workers)
    origin = [str(path.resolve()) for path in ([args.data_dir] if args.data_dir else args.tracks)]
    for split, source in sources.items():  # so that a refusal leaves every split as it was
        check_folder(source, args.save_dir / split, args.overwrite, origin)
    status = 0
    for split, source in sources.items():
        folder = args.save_dir / split
        written = write_store(
            source, folder, workers, args.skip_bad, progress=not args.no_pbar, overwrite=args.overwrite, origin=origin
        )
        for message in written.broken:
            print(f"broken: {message}", file=sys.stderr)
        counts = f"{folder}: {written.scenes} {find_spec(source.data_ver).name} scenes"
        if written.finished:
            for note in [*getattr(source, "notes", []), *getattr(source, "gaps", [])]:
                print(f"note: {note}")
            print(counts + (f"; {len(written.broken)} broken ones skipped" if written.broken else ""))
            continue
        status = 2
        way_out = ", or add --skip_bad to do without them" if written.scenes else ""
        print(f"error: {counts} kept, {len(written.broken)} broken. Mend them and run again{way_out}.", file=sys.stderr)
    return status


if __name__ == "__main__":
    run_script(main)
