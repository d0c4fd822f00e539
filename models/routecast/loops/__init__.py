"""Routecast's geometry once more, as plain loops over one target at a time, which Numba compiles for a CPU.

A GPU, a gradient and an ONNX export need the tensor forms in the folder above. On a CPU those spend their time on
operator calls and on padding. A file here stands in for its namesake there, and takes its constants from it.
`tests/models/test_loops.py` holds the two forms to the same results, so change them together.
"""
