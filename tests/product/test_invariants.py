"""Whole runs of seeded mixtures of the fleet's features, budgets and prices keep what must always hold."""

import tomllib
from pathlib import Path

import pytest
import tomli_w
from invariants import assert_adds_up
from runtime.sim.random_scenarios import Dice, random_scenario

import fedsim

POWERS = {"compute_power": "2 W", "send_power": "1 W", "receive_power": "0.5 W", "tail_power": "0.1 W"}
PRICES = {"egress_per_gb": 900, "ingress_per_gb": 300, "cdn_per_gb": 50, "per_million_messages": 1000}


def mixture(seed, folder):
    keys, _ = random_scenario(seed, folder)
    dice = Dice(-seed)
    path = Path(keys["population"]["profile"])
    profile = tomllib.loads(path.read_text())
    for tier in profile["tiers"]:
        tier |= POWERS | {"radio_tail": "1 s"} | dice.some(0.3, data_cap="2 MB/1 h")
        tier |= dice.choice([{}, {"battery": "0.02 Wh", "idle_power": "1 mW"}])
    path.write_text(tomli_w.dumps(profile))
    if keys["server"]["mode"] == "sync":
        keys["server"] |= dice.some(0.3, round_interval=dice.seconds(5, 40))
    return keys | {"prices": PRICES, "report": {"enabled": seed % 20 == 0}}


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 8)) for n in range(1, 31)])
def test_totals_links_and_the_critical_path_add_up(tmp_path, seed):
    run = fedsim.run(mixture(seed, tmp_path), out=tmp_path / "run")
    assert_adds_up(run)
    ingress = run.summary["cost"]["items"]["attempts"]["ingress"]
    assert ingress == pytest.approx(run.summary["bytes_up"] * 300 / 1e9)
