"""Scenes: their record, their readers, and the feature store."""
