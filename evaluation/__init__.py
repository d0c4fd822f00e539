"""Forecasts, and how they are scored, written and drawn."""
