"""Small parts that know nothing about traffic. Nothing here imports the rest of the project."""

from utils.moved import find_moved_modules

find_moved_modules()
