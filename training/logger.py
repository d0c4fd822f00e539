"""The screen, the text log and TensorBoard. Only rank 0 has a folder; elsewhere this does nothing."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm


class Logger:
    def __init__(self, folder: Path | None, first_step: int = 0) -> None:
        self.folder = folder
        self._board = None
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder), purge_step=first_step + 1)  # hides steps that will be redone

    def print(self, text: str, show: bool = True) -> None:
        if self.folder is not None:
            if show:
                with tqdm.external_write_mode():
                    print(text, flush=True)
            with (self.folder / "train.log").open("a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%F %T')} {text}\n")

    def scalars(self, group: str, values: Mapping[str, float], step: int) -> None:
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(f"{group}/{name}", value, step)

    def figures(self, group: str, figures: Mapping[str, Any], step: int) -> None:
        if self._board:
            for name, figure in figures.items():
                self._board.add_figure(f"{group}/{name}", figure, step, close=False)

    def close(self) -> None:
        if self._board:
            self._board.close()
