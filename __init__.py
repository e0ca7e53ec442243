"""Diptych: self-supervised image pretraining."""
