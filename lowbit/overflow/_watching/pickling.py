"""A ledger as plain data, for a report's pickle. Every later release must open those.

A pickle names nothing of lowbit's but public classes. It holds verdicts, and not how they came.
"""

from __future__ import annotations

from typing import Any

from lowbit.overflow._watching.families import Family
from lowbit.overflow._watching.ledger import Ledger, Origin, Site
from lowbit.overflow._watching.origins import Finding

VERSION = 1
_OF_LEDGER = ("ranges", "operations", "notes", "shows", "harmed")
_OF_ORIGIN = ("mask", "harmful", "step", "in_optimizer", "hidden_by", "consequence", "excuse")


def stored(ledger: Ledger) -> dict[str, Any]:
    origins = sorted(ledger.origins.values(), key=lambda each: each.when)
    places = {origin: place for place, origin in enumerate(origins)}
    return {
        "version": VERSION,
        "fits": ledger.fits,
        "repair": ledger.repair,
        "unsure": ledger.unsure(),
        **{name: getattr(ledger, name) for name in _OF_LEDGER},
        "origins": [
            {
                "site": tuple(origin.site),
                "family": origin.family.name,
                "format": origin.fmt,
                "finding": origin.finding._asdict(),
                "causes": sorted(places[cause] for cause in origin.causes if cause in places),
                **{name: getattr(origin, name) for name in _OF_ORIGIN},
            }
            for origin in origins
        ],
    }


def loaded(state: dict[str, Any]) -> Ledger:
    if state["version"] != VERSION:
        raise ValueError(
            f"this report was stored in version {state['version']!r} of the format, and this "
            f"lowbit reads version {VERSION}: upgrade lowbit"
        )
    ledger = Ledger(state["fits"], state["repair"])
    vars(ledger).update({name: state[name] for name in _OF_LEDGER})
    ledger.doubts = dict.fromkeys(state["unsure"])
    origins = []
    for place, each in enumerate(state["origins"]):
        site, finding = Site(*each["site"]), Finding(**each["finding"])
        origin = Origin(ledger, site, Family[each["family"]], each["format"], finding)
        vars(origin).update({name: each[name] for name in _OF_ORIGIN}, when=(place,))
        ledger.origins[site, str(place)] = origin
        origins.append(origin)
    for origin, each in zip(origins, state["origins"]):
        origin.causes = {origins[place] for place in each["causes"]}
    return ledger
