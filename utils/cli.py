"""The `lanecast` command of an installed package."""

import runpy
import sys

from utils.errors import nearest

COMMANDS = {
    "demo": "generate scenes, train, score and draw",
    "preprocess": "read a data set into a feature store",
    "train": "train a config",
    "eval": "predict, score and export submissions",
    "compare": "set results side by side in a table",
    "visualize": "draw scenes and forecasts",
    "export": "write a model to ONNX",
}
HELP = "\n".join(
    [
        "usage: lanecast COMMAND [flags]\n\ncommands (each has its own --help):",
        *(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()),
        "\nexample:\n  lanecast train --adv_cfg_path config.lanecast_av1_cfg --features_dir features/av1",
    ]
)


def main() -> int:
    command, *flags = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(HELP)
    elif command == "--version":
        from importlib.metadata import version

        print(version("lanecast"))
    elif command in COMMANDS:
        sys.argv[1:] = flags
        runpy.run_module(f"lanecast.{command}", run_name="__main__", alter_sys=True)
    else:
        print(f"error: no command {command}. {nearest(command, COMMANDS)}", file=sys.stderr)
        return 2
    return 0
