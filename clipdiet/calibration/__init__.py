"""Activation ranges."""

from typing import Literal

Method = Literal["mse", "percentile", "entropy", "minmax"]
