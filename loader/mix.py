"""The feature directories that a run trains on, and how many of each one's scenes an epoch takes.

An epoch passes once over the first directory. The others give scenes in proportion to their weights, and each goes
through all of its own before it repeats any.
"""

import math
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data.store import MANIFEST
from loader.batches import Batches, spec_of
from loader.loader import Loader
from loader.score import validated_agents
from loader.seen import fingerprint
from utils.errors import UserError


@dataclass(frozen=True)
class Part:
    """One feature directory of a run."""

    name: str  # in the log
    train: dict[str, Any]  # the data set of each split that is trained on
    val: Any  # None if it has no such split

    @property
    def scenes(self) -> int:
        return sum(map(len, self.train.values()))


class Mix:
    """Opens the directories of --features_dir. The scenes of all but the first are brought to the config's steps."""

    def __init__(self, loader: Loader, args: Namespace) -> None:
        folders, weights, self.seed = [args.features_dir, *args.mixed_dirs], args.mix_weights, args.seed
        if weights and len(weights) != len(folders):
            raise UserError(
                f"--mix_weights has {len(weights)} weights. Give one for each of the {len(folders)} folders."
            )
        splits = ("train", "val") if args.train_on_val else ("train",)
        is_asked = bool(weights or args.mixed_dirs)  # else features of another data set are taken for a mistake
        first = {split: loader.get_split(split, training=True, may_convert=is_asked) for split in splits}
        own_spec = spec_of(first["train"])
        self.spec = loader.spec if getattr(first["train"], "converted", None) else own_spec
        val = loader.get_split("val", may_convert=is_asked, agents=validated_agents(own_spec))

        names = [Path(str(folder)).resolve().name for folder in folders]
        names = [f"{name}_{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
        self.parts = [Part(names[0], first, val)]
        for name, folder in zip(names[1:], args.mixed_dirs, strict=True):
            train = {split: loader.get_converted(folder, split, self.spec, training=True) for split in splits}
            agents, has_val = validated_agents(train["train"].spec), Path(folder, "val", MANIFEST).exists()
            val = loader.get_converted(folder, "val", self.spec, agents=agents) if has_val else None
            self.parts.append(Part(name, train, val))

        self._sizes = [Batches(list(part.train.values()), self.seed).sizes() for part in self.parts]
        weights = weights or [part.scenes for part in self.parts]
        self.draws = [max(1, round(self.parts[0].scenes * weight / weights[0])) for weight in weights]
        # A scene that an epoch takes several times stands in `datasets` as often, so that each is augmented afresh.
        self._copies = [math.ceil(n / part.scenes) for n, part in zip(self.draws, self.parts, strict=True)]
        self.datasets = [
            one for part, count in zip(self.parts, self._copies, strict=True) for one in [*part.train.values()] * count
        ]

    def sizes(self) -> np.ndarray:
        """Return each scene's size, by which steps are formed.

        In a mix it is the scene's rank within its own data set, so that a step holds some scenes of each.
        """
        if len(self.parts) == 1:
            return self._sizes[0]
        ranks = [np.sort(sizes).searchsorted(sizes) / len(sizes) for sizes in self._sizes]
        return np.concatenate([np.tile(one, copies) for one, copies in zip(ranks, self._copies, strict=True)])

    def scenes_of(self, epoch: int) -> np.ndarray:
        """Return the scenes that an epoch takes, as places in `datasets` laid end to end."""
        chosen, start = [], 0
        for number, (part, draws, copies) in enumerate(zip(self.parts, self.draws, self._copies, strict=True)):
            order = np.random.default_rng([self.seed, number, 2]).permutation(part.scenes)
            copy, turn = np.divmod((epoch * draws + np.arange(draws)) % (copies * part.scenes), part.scenes)
            chosen.append(np.sort(start + copy * part.scenes + order[turn]))
            start += copies * part.scenes
        return np.concatenate(chosen)

    def fingerprints(self) -> dict[str, str]:
        """Describe the data, so that a resumed run can tell whether they are the same."""
        first, *others = self.parts
        found = {split: fingerprint(one) for split, one in (first.train | {"validation": first.val}).items()}
        for number, (part, draws) in enumerate(zip(others, self.draws[1:], strict=True), 2):
            found |= {f"{split} {number}": f"{draws} of {fingerprint(one)}" for split, one in part.train.items()}
        return found

    def describe(self) -> list[str]:
        """Return a line for each directory, unless there is only one, which is read as it is."""
        lines = []
        for part, draws in zip(self.parts, self.draws, strict=True):
            converted = getattr(part.train["train"], "converted", None)
            share = f"{draws:,} scenes an epoch ({draws / sum(self.draws):.0%}), drawn from {part.scenes:,}"
            lines.append(f"{part.name}: {share}" + (f"; {converted.changes()}" if converted else ""))
        return lines if len(lines) > 1 or converted else []
