"""A worker's part in writing a store: from a few items of a source to the rows that will hold them."""

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from data.readers.source import Reader
from data.spec import Spec
from data.store.details import details_of, pack
from data.store.record import encode, to_table
from utils.errors import UserError


class TaskResult(NamedTuple):
    scenes: pa.Table
    details: pa.Table
    broken: list[str]
    cities: set[str]  # those whose lane pieces the scenes share
    mapped_cities: set[str]  # those whose whole maps they share


def read_task(reader: Reader, spec: Spec, items: list[str]) -> TaskResult:
    rows, details, broken = [], [], []
    cities, mapped_cities = set(), set()
    for item in items:
        try:
            scene = reader.read(item)
        except UserError as error:
            broken.append(str(error))
            continue
        if _layout(scene.spec) != _layout(spec):
            raise UserError(f"the reader of {spec} gave {item} as a scene of {scene.spec}. Give it the same Spec.")
        if scene.lanes.signal is not None and not spec.has_signals:
            raise UserError(f"the reader of {spec} gave {item} signals. Give its Spec has_signals=True.")
        if scene.map is not None and not hasattr(reader, "city_road_map"):  # so the scene must hold its own map
            scene = replace(scene, map=replace(scene.map, city_elements=None))
        rows.append(encode(scene))
        details.append(details_of(scene))
        if scene.city_pieces is not None:
            cities.add(scene.city)
        if details[-1].city_elements is not None:
            mapped_cities.add(scene.city)
    return TaskResult(to_table(rows, spec.has_signals), pack(details), broken, cities, mapped_cities)


def _layout(spec: Spec) -> tuple[object, ...]:
    """What the rows of one store must have in common."""
    return spec.horizon, spec.step_s, spec.has_signals
