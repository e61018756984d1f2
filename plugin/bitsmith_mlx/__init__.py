"""Holds the library through which bitsmith uses MLX. bitsmith finds it by itself, so there is nothing to import."""
