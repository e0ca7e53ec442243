"""The settings: their flags, sections, defaults and recipes. Nothing here imports torch."""
