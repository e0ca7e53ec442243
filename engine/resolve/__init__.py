"""From the settings that were asked for to those that a run uses."""
