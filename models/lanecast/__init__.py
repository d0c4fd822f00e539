"""The Lanecast model: each target reads a fixed number of nearby tokens, in its own frame."""
