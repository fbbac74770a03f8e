"""The benchmark's cases, one group per module."""
