"""Dictionaries trained with Lightning, for one system or for two that share a network."""
