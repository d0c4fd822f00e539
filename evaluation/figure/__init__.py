"""The parts of a scene's figure, which `evaluation/plot.py` puts together.

The colours are Okabe and Ito's, which colour-blind readers can tell apart, and no meaning rests on colour alone.
"""
