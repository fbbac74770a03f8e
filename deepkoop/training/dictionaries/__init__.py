"""The presets of ``learn``, which train a dictionary on snapshot pairs."""
