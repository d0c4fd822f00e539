"""SIMPL (Zhang, Li, Liu and Shen, RA-L 2024). Parameters carry its authors' names, so their checkpoints load."""
