"""Long recordings of traffic: reading them, and cutting them into scenes at a model's rate."""

from data.recordings.recording import Recording

__all__ = ["Recording"]
