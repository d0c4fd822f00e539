"""In a wheel the top-level folders move under `lanecast/`: `utils` and `data` would collide with everyone's."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ("config", "data", "evaluation", "loader", "models", "utils")
SCRIPTS = ("compare", "demo", "eval", "export", "preprocess", "sweep", "train", "visualize")
_IMPORT = re.compile(rf"^(\s*from )((?:{'|'.join(PACKAGES + SCRIPTS)})[. ])", re.MULTILINE)
_GENERATED = {
    "__init__.py": '''"""Motion forecasting. The names below load when first used, so that `--help` answers at once."""

from importlib import import_module

_HOMES = {
    "Loader": "loader",
    "Predictor": "loader",
    "Scene": "data.scene",
    "Spec": "data.spec",
    "Forecast": "evaluation.forecast",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lanecast' has no attribute {name!r}")
    return getattr(import_module(f"lanecast.{_HOMES[name]}"), name)
''',
    "__main__.py": "from lanecast.utils.flags import run_command\n\nrun_command()\n",
}


class Relocate(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("Lanecast has no editable install. Run the scripts in the clone, or `pip install .`")
        root = Path(self.root)
        files = [root / f"{name}.py" for name in SCRIPTS] + [
            f for name in PACKAGES for f in (root / name).rglob("*.py")
        ]
        sources = {str(f.relative_to(root)): _IMPORT.sub(r"\1lanecast.\2", f.read_text("utf-8")) for f in files}
        self._staging = tempfile.TemporaryDirectory()
        for name, text in (sources | _GENERATED).items():
            path = Path(self._staging.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        build_data["force_include"][self._staging.name] = "lanecast"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
