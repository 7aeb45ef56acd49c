"""Settings: their definitions, presets and loading."""
