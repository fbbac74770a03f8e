"""The public analyses: presets that assemble the layers below."""
