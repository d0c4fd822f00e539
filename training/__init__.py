"""One step, validation, and the folder and the log of a run. The loop itself is in train.py."""
