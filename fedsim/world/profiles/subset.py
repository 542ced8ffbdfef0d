"""Some tiers of a profile, as a profile of their own."""

from fnmatch import fnmatchcase
from typing import Any

from fedsim.errors import InputError
from fedsim.scenario.world.profile import Profile


def tiers_matching(profile: Profile, pattern: str) -> list[dict[str, Any]]:
    """As a file would spell them. Their shares, and the ranges of those, are scaled to add up to 1."""
    tiers = [tier.written() for tier in profile.tiers if fnmatchcase(tier.name.lower(), pattern.lower())]
    total = sum(tier["share"] for tier in tiers)
    if not total:
        names = ", ".join(tier.name for tier in profile.tiers if tier.share)
        raise InputError(f"no tier matches {pattern!r}; they are {names}")

    def scaled(share: float) -> float:
        return min(round(share / total, 6), 1)

    for tier in tiers:
        tier["share"] = scaled(tier["share"])
        if ends := tier.get("ranges", {}).get("share"):
            tier["ranges"]["share"] = list(map(scaled, ends))
    return tiers
