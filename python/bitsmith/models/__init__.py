"""Holds `cache`, where mlx-lm has it. The models themselves are native code."""
