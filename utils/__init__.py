"""Small parts that know nothing about traffic. Only `evaluator.py` imports the rest of the project."""
