"""Networks and their losses."""

from utils import moved  # noqa: F401 - importing `utils` lets this folder's old module names be found
