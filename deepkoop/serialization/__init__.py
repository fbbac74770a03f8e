"""Checkpoints: the atomic file, the schema registry and the migrations."""
