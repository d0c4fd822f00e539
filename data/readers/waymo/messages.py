"""The fields of Waymo's messages that we read or write. The numbers are Waymo's, and the names are ours.

States and points are declared as bytes, so that `as_columns` reads them all at once. Enums are declared as numbers,
so that a value which a later edition adds is not lost.
"""

from utils.messages import Field, declare

_SCENARIO = {
    "Scenario": [
        Field(1, "times_s", "double", repeated=True),
        Field(2, "tracks", "Track", repeated=True),
        Field(4, "ids_of_interest", "int32", repeated=True),
        Field(5, "id", "string"),
        Field(6, "ego_index", "int32"),
        Field(7, "signal_steps", "SignalStep", repeated=True),
        Field(8, "features", "Feature", repeated=True),
        Field(10, "now", "int32"),
        Field(11, "targets", "Target", repeated=True),
    ],
    "Track": [Field(1, "id", "int32"), Field(2, "type", "int32"), Field(3, "states", "bytes", repeated=True)],
    "States": [
        Field(2, "x", "double", repeated=True),
        Field(3, "y", "double", repeated=True),
        Field(4, "z", "double", repeated=True),
        Field(5, "length", "float", repeated=True),
        Field(6, "width", "float", repeated=True),
        Field(7, "height", "float", repeated=True),
        Field(8, "heading", "float", repeated=True),
        Field(9, "velocity_x", "float", repeated=True),
        Field(10, "velocity_y", "float", repeated=True),
        Field(11, "valid", "bool", repeated=True),
    ],
    "Target": [Field(1, "index", "int32"), Field(2, "difficulty", "int32")],
    "SignalStep": [Field(1, "signals", "Signal", repeated=True)],
    "Signal": [Field(1, "lane_id", "int64"), Field(2, "state", "int32"), Field(3, "stop_point", "bytes")],
}

_MAP = {
    "Feature": [
        Field(1, "id", "int64"),
        Field(3, "lane", "Lane"),
        Field(4, "road_line", "Line"),
        Field(5, "road_edge", "Line"),
        Field(7, "stop_sign", "StopSign"),
        Field(8, "crosswalk", "Area"),
        Field(9, "speed_bump", "Area"),
        Field(10, "driveway", "Area"),
    ],
    "Lane": [
        Field(1, "speed_limit_mph", "double"),
        Field(2, "type", "int32"),
        Field(3, "interpolating", "bool"),
        Field(8, "points", "bytes", repeated=True),
        Field(9, "entries", "int64", repeated=True, packed=True),
        Field(10, "exits", "int64", repeated=True, packed=True),
        Field(11, "left_neighbours", "Neighbour", repeated=True),
        Field(12, "right_neighbours", "Neighbour", repeated=True),
        Field(13, "left_boundaries", "Boundary", repeated=True),
        Field(14, "right_boundaries", "Boundary", repeated=True),
    ],
    "Neighbour": [
        Field(1, "lane_id", "int64"),
        Field(2, "first", "int32"),
        Field(3, "last", "int32"),
        Field(4, "its_first", "int32"),
        Field(5, "its_last", "int32"),
    ],
    "Boundary": [
        Field(1, "first", "int32"),
        Field(2, "last", "int32"),
        Field(3, "feature_id", "int64"),
        Field(4, "type", "int32"),
    ],
    "Line": [Field(1, "type", "int32"), Field(2, "points", "bytes", repeated=True)],
    "StopSign": [Field(1, "lane_ids", "int64", repeated=True), Field(2, "points", "bytes", repeated=True)],
    "Area": [Field(1, "points", "bytes", repeated=True)],
    "Points": [
        Field(1, "x", "double", repeated=True),
        Field(2, "y", "double", repeated=True),
        Field(3, "z", "double", repeated=True),
    ],
}

# A field that is declared single merges its repeats. So a scenario, read as this, gives all the points of each kind of
# feature as three columns.
_MERGED = {
    "MergedScenario": [Field(8, "features", "MergedFeatures")],
    "MergedFeatures": [field._replace(type=f"Merged{field.type}") for field in _MAP["Feature"][1:]],
    "MergedLane": [Field(8, "points", "Points")],
    "MergedLine": [Field(2, "points", "Points")],
    "MergedStopSign": [Field(2, "points", "Points")],
    "MergedArea": [Field(1, "points", "Points")],
}

_SUBMISSION = {
    "Submission": [
        Field(1, "scenarios", "Predictions", repeated=True),
        Field(2, "kind", "int32"),
        # These keep Waymo's names, by which users know them.
        Field(3, "account_name", "string"),
        Field(4, "unique_method_name", "string"),
        Field(5, "authors", "string", repeated=True),
        Field(6, "affiliation", "string"),
        Field(7, "description", "string"),
        Field(8, "method_link", "string"),
        Field(9, "uses_lidar_data", "bool"),
        Field(10, "uses_camera_data", "bool"),
        Field(11, "uses_public_model_pretraining", "bool"),
        Field(12, "num_model_parameters", "string"),
        Field(13, "public_model_names", "string", repeated=True),
    ],
    "Predictions": [Field(1, "id", "string"), Field(2, "marginal", "Marginal"), Field(3, "joint", "Joint")],
    "Path": [Field(2, "x", "float", repeated=True, packed=True), Field(3, "y", "float", repeated=True, packed=True)],
    "Marginal": [Field(1, "agents", "AgentModes", repeated=True)],
    "AgentModes": [Field(1, "id", "int32"), Field(2, "modes", "Mode", repeated=True)],
    "Mode": [Field(1, "path", "Path"), Field(2, "confidence", "float")],
    "Joint": [Field(1, "worlds", "World", repeated=True)],
    "World": [Field(2, "agents", "AgentPath", repeated=True), Field(3, "confidence", "float")],
    "AgentPath": [Field(1, "id", "int32"), Field(2, "path", "Path")],
}

FIELDS = _SCENARIO | _MAP | _SUBMISSION
_CLASSES = declare(FIELDS | _MERGED)
Scenario = _CLASSES["Scenario"]
MergedScenario = _CLASSES["MergedScenario"]
States = _CLASSES["States"]
Points = _CLASSES["Points"]
Submission = _CLASSES["Submission"]
MARGINAL, JOINT = 1, 2  # the kinds of submission
