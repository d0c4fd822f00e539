"""Waymo Open Motion's official metrics and submission files."""
