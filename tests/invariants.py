"""What must hold for every simulated run, whatever its features."""

import numpy as np
import pytest


def carried(attempts, way):
    """Bytes of bodies that have certainly crossed a shared link: those of whole transfers."""
    finished = (
        attempts.downloaded.notna()
        if way == "down"
        else attempts.outcome.isin(["aggregated", "late", "stale"])
    )
    return attempts[f"payload_{way}"][finished].sum()


def assert_adds_up(run):
    summary = run.summary
    attempts = run.attempts
    seconds = summary["virtual_seconds"]

    assert summary["attempts"] == len(attempts) == attempts.attempt.nunique()
    assert summary["updates"] == (attempts.outcome == "aggregated").sum() == run.rounds.updates.sum()
    for key in ("bytes_up", "bytes_down"):
        assert summary[key] == attempts[key].sum() >= run.rounds[key].sum()
    assert (summary["joules"] or 0) == pytest.approx((attempts.joules_compute + attempts.joules_radio).sum())
    assert summary["cost"]["total"] == pytest.approx(
        sum(sum(each.values()) for each in summary["cost"]["items"].values())
    )

    assert sum(summary["critical_path"].values()) == pytest.approx(seconds, rel=1e-6)
    moments = attempts[["checked_in", "admitted", "downloaded", "trained", "ended"]].ffill(axis=1).to_numpy()
    assert (np.diff(moments) >= 0).all() and (moments <= seconds + 1e-9).all()

    network = run.scenario.network
    if not run.scenario.regions.count:
        egress = network.cdn.egress if network.cdn else network.server_egress
        for way, link, rate in (
            ("up", "ingress", network.server_ingress),
            ("down", "cdn" if network.cdn else "egress", egress),
        ):
            if rate and not run.scenario.secure_aggregation.enabled:
                assert carried(attempts, way) <= rate * seconds
            if rate and len(run.link_load):
                assert run.link_load[f"{link}_peak"].max() <= rate * (1 + 1e-6)
