"""Writes, which go to the origin first and are cached after it has accepted them."""
