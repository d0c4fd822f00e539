"""The feature store: each split's scenes, in a few large files."""

from data.store.manifest import FORMAT, MANIFEST, UNFINISHED, VERSION
from data.store.reader import Store
from data.store.shard import map_table

__all__ = ["FORMAT", "MANIFEST", "UNFINISHED", "VERSION", "Store", "map_table"]
