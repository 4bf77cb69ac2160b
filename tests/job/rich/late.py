"""Imported only inside a function. Part of a pinned fingerprint: do not change it."""

OFFSET = -0.0 + 1e22


def shifted(number, *, by=OFFSET):
    return number + by
