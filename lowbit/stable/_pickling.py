"""What the pickles of both frameworks share. Every later release must open them.

A pickle names nothing of lowbit's but the public STensor class of its backend. It holds mantissas
and whole exponents whose product is the value, and none of the exponents that mark a zero or an
inf in memory. Loading normalises them again, so the form in memory is free to change.
"""

from __future__ import annotations

from typing import Any

VERSION = 1


def check_version(state: dict[str, Any]) -> None:
    if state["version"] != VERSION:
        raise ValueError(
            f"this STensor was stored in version {state['version']!r} of the format, and this "
            f"lowbit reads version {VERSION}: upgrade lowbit"
        )
