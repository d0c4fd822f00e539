"""Small parts with one job each. Nothing here imports the rest of the project."""
