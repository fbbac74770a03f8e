"""Identifying a system with controls, by cross-validated free-run error."""
