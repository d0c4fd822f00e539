"""One file a family of metrics. `base.py` says what a metric is."""
