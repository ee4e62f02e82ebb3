"""The conventions in which a rotation can come."""

from typing import NamedTuple


class Form(NamedTuple):
    interleaved: bool
    """Pair feature 2i with 2i + 1, rather than i with i + R/2."""
    per_pair: bool
    """The tables have an entry for each pair, rather than for each feature."""
    round_once: bool = False
    """Use float32 arithmetic even if the tables have the input's dtype."""
