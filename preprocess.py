"""A data set's raw files, long recordings or synthetic scenes, to a feature store."""

from utils.flags import preprocess_flags

if __name__ == "__main__":
    preprocess_flags().parse_args()  # --help and typing mistakes answer before the slow imports

import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import cast

from data.readers.folders import split_folders
from data.readers.recognise import SENSOR_LOG_FILES, first_files, named_spec, reader_of, recognise
from data.readers.set_aside import set_aside
from data.readers.source import FirstScenes, Source
from data.spec import AV2, SPECS, find_spec, steps_in
from data.store.manifest import SMALL_SCENES
from data.store.writer import check_folder, write_store
from data.synthetic.source import Synthetic, synthetic_splits
from utils.errors import UserError, run_script, some
from utils.runtime import usable_cores

DEFAULT_STRIDE_S = 1.0


def synthetic_sources(args: Namespace) -> dict[str, Synthetic]:
    whole = _synthetic_splits(args, args.synthetic)
    if not args.small:
        return whole
    small = _synthetic_splits(args, min(args.synthetic, SMALL_SCENES))
    return {split: cast(Synthetic, FirstScenes(whole[split], small[split].count)) for split in whole}


def _synthetic_splits(args: Namespace, count: int) -> dict[str, Synthetic]:
    data_ver = named_spec(args.data_ver or "av1")
    if args.mode:
        return {args.mode: Synthetic(count, args.mode, data_ver, args.seed)}
    return synthetic_splits(count, data_ver, args.seed)


def raw_sources(args: Namespace) -> Mapping[str, Source]:
    sources = recording_sources(args) if has_recordings(args) else download_sources(args)
    if args.small:
        return {name: cast(Source, FirstScenes(source, SMALL_SCENES)) for name, source in sources.items()}
    return sources


def has_recordings(args: Namespace) -> bool:
    """Sensor logs are recognised by their files, unless the user's own reader is to read them."""
    if args.data_dir is None:
        return bool(args.tracks)
    is_shipped = args.data_ver is None or args.data_ver in SPECS
    return (is_shipped or bool(args.stride)) and any(
        file.name in SENSOR_LOG_FILES for file in first_files(args.data_dir)
    )


def recording_sources(args: Namespace) -> Mapping[str, Source]:
    from data.recordings.sensor_log import logs_in  # these need pandas, which is slow to load
    from data.recordings.source import RecordingSplit

    if args.tracks and not (args.mode and args.data_ver):
        raise UserError("--tracks needs --mode, for the split to write, and --data_ver, for the rate and the horizons.")
    spec = named_spec(args.data_ver or AV2.name)
    stride = args.stride or steps_in(DEFAULT_STRIDE_S, spec.step_s)
    if args.tracks:
        return {args.mode: RecordingSplit(args.tracks, spec, stride, args.lanes, args.clock_hz)}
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
    from data.synthetic.raw import write_raw  # the only part that needs pandas

    if not args.synthetic or (args.save_dir.is_dir() and any(args.save_dir.iterdir())):
        raise UserError("--raw needs --synthetic N, and a --save_dir that is new or empty.")
    write_raw(args.save_dir, synthetic_sources(args).values())


def refuse_idle_flags(args: Namespace) -> None:
    if args.synthetic and args.convention:
        raise UserError("--convention is for --data_dir, not for --synthetic.")
    if args.raw and args.set_aside:
        raise UserError("--set_aside writes features, so it takes no --raw.")
    if (args.lanes or args.clock_hz) and not args.tracks:
        raise UserError("--lanes and --clock_hz are for --tracks.")
    if args.stride and not has_recordings(args):
        raise UserError("--stride is for recordings: --tracks, or a --data_dir of Argoverse 2 sensor logs.")
    if (args.convention or args.map_dir) and has_recordings(args):
        raise UserError("recordings take no --convention or --map_dir. The lanes of --tracks are named with --lanes.")


def main(argv: list[str] | None = None) -> int:
    args = preprocess_flags().parse_args(argv)
    refuse_idle_flags(args)
    if args.raw:
        write_raw_files(args)
        return 0
    sources = synthetic_sources(args) if args.synthetic else raw_sources(args)
    workers = usable_cores() if args.workers is None else args.workers
    if args.set_aside:
        if "train" not in sources:
            raise UserError(f"--set_aside divides a split named train, and there is only {some(sources)}.")
        sources = set_aside(sources["train"], args.set_aside, workers)
    origin = some(path.resolve() for path in ([args.data_dir] if args.data_dir else args.tracks)) or None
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
            for note in getattr(source, "notes", []):
                print(f"note: {note}")
            print(counts + (f"; {len(written.broken)} broken ones skipped" if written.broken else ""))
            continue
        status = 2
        way_out = ", or add --skip_bad to do without them" if written.scenes else ""
        print(f"error: {counts} kept, {len(written.broken)} broken. Mend them and run again{way_out}.", file=sys.stderr)
    return status


if __name__ == "__main__":
    run_script(main)
