"""Describes what a checkout offers to programs. `python -m tests.released.interface` prints it for a release."""

import ast
import importlib
import inspect
import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECTIONS = ("dataset", "net", "loss", "opt", "eval")
PLAIN = (int, float, str, bool, type(None))


def defined_names(path):
    """The public names that a file defines itself."""
    names = []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def parameters(function):
    """Each parameter as `name`, `name=default` or `*name`. A lone `*` comes before those that need their keyword."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        default = repr(parameter.default) if isinstance(parameter.default, PLAIN) else "..."
        words.append(stars + parameter.name + ("" if parameter.default is parameter.empty else f"={default}"))
    return " ".join(words)


def signature(value):
    """The parameters of something that can be called, or None."""
    if not callable(value):
        return None
    try:
        return parameters(value)
    except ValueError:  # it is written in C
        return None


def describe_module(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(name)
    names = {}
    for public in defined_names(path) + getattr(module, "__all__", []):
        value = getattr(module, public)
        names[public] = signature(value)
        if inspect.isclass(value) and value.__module__ == name:
            members = [member for member in vars(value) if not member.startswith("_") or member == "__call__"]
            names |= {f"{public}.{member}": signature(getattr(value, member)) for member in members}
    return name, names


def describe_flags(script):
    parser = getattr(importlib.import_module("utils.flags"), f"{script}_flags")()
    return sorted(flag for action in parser._actions for flag in action.option_strings)


def describe_config(name):
    config = importlib.import_module(f"config.{name}").AdvCfg()
    return {section: getattr(config, f"get_{section}_cfg")() for section in SECTIONS} | {"recipe": config.get_recipe()}


def describe():
    folders = [path.parent for path in ROOT.glob("*/__init__.py")]
    files = sorted([*ROOT.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))])
    scripts = ("demo", "eval", "export", "preprocess", "train", "visualize")
    return {
        "modules": dict(describe_module(path) for path in files if path.name != "hatch_build.py"),
        "flags": {script: describe_flags(script) for script in scripts},
        "configs": {path.stem: describe_config(path.stem) for path in sorted(ROOT.glob("config/*_cfg.py"))},
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
