"""Data sets, scenes and batches: their records, their readers, and the feature store."""
