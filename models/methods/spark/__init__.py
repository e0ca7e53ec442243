"""SparK: the method, its decoder, and the masking of a convolutional backbone."""

from diptych.models.methods.spark.method import SparK

__all__ = ["SparK"]
