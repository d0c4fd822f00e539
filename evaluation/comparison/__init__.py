"""Tables that set the results of several experiments side by side: what compare.py writes."""
