"""Waymo's files, encoded here byte by byte, so that our own field numbers and framing are put to the test."""

import struct

import numpy as np

from data.readers.waymo_format import check_of

STEPS, NOW = 91, 10
CORNER = np.array([7000.123456789, -3000.987654321])  # as far from the origin as Waymo's coordinates are
RED, GREEN = 4, 6


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def whole(number, value):
    return _varint(number << 3) + _varint(int(value))


def double(number, value):
    return _varint(number << 3 | 1) + struct.pack("<d", value)


def single(number, value):
    return _varint(number << 3 | 5) + struct.pack("<f", value)


def nested(number, *parts):
    content = b"".join(parts)
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _points(number, *places):
    return b"".join(nested(number, double(1, CORNER[0] + x), double(2, CORNER[1] + y), double(3, 9)) for x, y in places)


def _track(track_id, kind, start, speed, seen, steps, detour_m=0):
    """It moves along x. Its states that are not valid hold leftovers."""
    states = []
    for step in range(steps):
        x, y = CORNER + start + [speed * step / 10, detour_m * (step > NOW)]
        place = double(2, x) + double(3, y) + double(4, 9.5)
        size = single(5, 4.5) + single(6, 2) + single(7, 1.5)
        motion = single(8, 2 * np.pi) + single(9, speed) + single(10, 0)
        states.append(nested(3, place, size, motion, whole(11, True)) if step in seen else nested(3, double(2, -1)))
    return nested(2, whole(1, track_id), whole(2, kind), *states)


def _map():
    """Lane 1 leads to lane 2, which has a signal. Lane 3 is beside lane 1. Lane 4 is a single point."""
    beside = nested(11, whole(1, 3), whole(2, 0), whole(3, 60), whole(4, 0), whole(5, 1))
    boundary = nested(13, whole(1, 0), whole(2, 60), whole(3, 5), whole(4, 1))
    first = [double(1, 25), whole(2, 2), _points(8, *((x / 2, 0) for x in range(61))), nested(10, _varint(2))]
    square = (20, 5), (22, 5), (22, -5), (20, -5)
    features = [
        nested(3, *first, beside, boundary),
        nested(3, whole(2, 2), whole(3, True), _points(8, (30, 0), (130, 0)), nested(9, _varint(1))),
        nested(3, whole(2, 3), _points(8, (0, 4), (30, 4))),
        nested(3, _points(8, (0, 40))),
        nested(4, whole(1, 1), _points(2, (0, 2), (30, 2))),
        nested(5, whole(1, 1), _points(2, (0, -2), (130, -2))),
        nested(7, whole(1, 3), _points(2, (30, 5))),
        *(nested(number, _points(1, *square)) for number in (8, 9, 10)),
    ]
    return b"".join(nested(8, whole(1, number), feature) for number, feature in enumerate(features, 1))


def scenario(name, speed=5.0, steps=STEPS, signal=RED, targets=(1, 2, 3), packed_times=False, has_other_future=False):
    """Its tracks are the ego vehicle 7, a car 20, a pedestrian 30 with a hole, a cyclist 40, and 50, who comes late."""
    times = [step / 10 for step in range(steps)]
    always, detour_m = range(STEPS), 3 * has_other_future
    late_light = nested(1, whole(1, 3), whole(2, RED), _points(3, (0, 4))) * has_other_future
    lights = [signal if step <= NOW or has_other_future else GREEN for step in range(steps)]
    parts = [
        nested(1, struct.pack(f"<{steps}d", *times)) if packed_times else b"".join(double(1, time) for time in times),
        _track(7, 1, [-10, 0], speed, always, steps),
        _track(20, 1, [5, 0], speed, always, steps, detour_m),
        _track(30, 2, [5, -8], 1, set(always) - {50, 51}, steps),
        _track(40, 3, [5, 4], 3, range(60) if has_other_future else always, steps, detour_m),
        _track(50, 1, [5, 12], speed, range(30, STEPS), steps),
        _track(60, 2, [9, 9], 1, range(NOW + 1, STEPS), steps) * has_other_future,
        whole(4, 40) + whole(4, 20),
        nested(5, name.encode()),
        whole(6, 0),
        *(
            nested(7, nested(1, whole(1, 2), whole(2, state), _points(3, (30, 0))), late_light * (step > NOW))
            for step, state in enumerate(lights)
        ),
        _map(),
        whole(10, NOW),
        *(nested(11, whole(1, index), whole(2, 2)) for index in targets),
        nested(12, b"lidar, which is skipped"),
    ]
    return b"".join(parts)


def record(content):
    length = struct.pack("<Q", len(content))
    return length + struct.pack("<I", check_of(length)) + content + struct.pack("<I", check_of(content))


def write_waymo(folder):
    """A download with four scenarios in each split. Those of the test split end at the present."""
    for split in ("training", "validation", "validation_interactive", "testing"):
        steps = NOW + 1 if split == "testing" else STEPS
        records = [record(scenario(f"{split[:2]}{number}", 2.0 + 3 * number, steps)) for number in range(4)]
        (folder / "scenario" / split).mkdir(parents=True)
        (folder / "scenario" / split / f"{split}.tfrecord-00000-of-00001").write_bytes(b"".join(records))
    return folder
