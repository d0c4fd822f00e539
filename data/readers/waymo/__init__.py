"""Waymo Open Motion, read with the protobuf library alone."""
