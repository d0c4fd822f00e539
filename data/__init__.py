"""Data sets, scenes and batches: their records, their readers, and the feature store."""

from utils import moved  # noqa: F401 - importing `utils` lets this folder's old module names be found
