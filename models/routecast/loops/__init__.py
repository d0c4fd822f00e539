"""Routecast's geometry once more, as plain loops over one target at a time, which Numba compiles for a CPU.

A GPU, a gradient and an ONNX export need the tensor forms in the folder above. On a CPU those spend their time on
operator calls and on padding. Each file here has the name of the one that it stands in for, and takes its constants
from there. `tests/models/test_loops.py` holds the two to the same results, so change them together.
"""
