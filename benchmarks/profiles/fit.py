"""Fits the measured figures of the built-in profiles again, and fails if a profile differs from its fit.

    python benchmarks/profiles/fit.py CLONES

Spreads are log-normal, fitted by maximum likelihood, and links end at the fastest test.
Figures are in the program's units.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sources import Clones

from fedsim.clock import SECOND
from fedsim.scenario.world.profile import load_profile

Figures = dict[str, float]
MBIT = 1e6 / 8
CLASSES = ("low", "middle", "high")
FLASH = "models/utils/device_util"
FLASH_BATCHES = {
    # Three times the forward pass, for the batches of FLASH's Android app and default.cfg.
    "femnist": 10 * 6 * (28 * 28 * 32 * 25 + 14 * 14 * 64 * 800 + 3136 * 2048 + 2048 * 62),
    "reddit": 10 * 10 * 6 * (2 * 4 * 256 * 512 + 256 * 10_000),
    "shakespeare": 100 * 80 * 6 * 4 * 256 * (8 + 256 + 512),
}
TINY_FLOPS = {"ic": 2 * 12.5e6, "ad": 2 * 0.264e6}
"""Of one inference with MLPerf Tiny's ResNet-8 and with its dense autoencoder."""
MICROCONTROLLER_LIMIT = 20
"""Assumed: the Mbit/s of TCP that a microcontroller can handle."""

# Figures that their publishers give as text. The profiles name each source.
VOLTS = 3.7
NRF9160 = {
    "lte-m": {
        "send_power": 0.100 * VOLTS,
        "receive_power": 0.045 * VOLTS,
        "wake_energy": 0.105,
        "tail_power": 0.09382 / 11 * VOLTS,
        "radio_tail": 11 * SECOND,
    },
    "nb-iot": {
        "receive_power": 0.035 * VOLTS,
        "wake_energy": 0.550,
    },
}
PI_5_TRAINING = ((1.8, 116.85), (4.1, 322.26), (0.6, 144.35), (0.06, 47.39), (0.2, 114.61), (1.1, 59.78))
"""GMACs of an image and seconds for 320: ResNet-18 and -50, three MobileNets and ViT tiny."""


def geometric_mean(values) -> float:
    return float(np.exp(np.log(values).mean()))


def spread(key: str, values) -> Figures:
    return {key: geometric_mean(values), f"{key}.sigma": float(np.log(values).std())}


def speed_tests(clones: Clones, technology: str) -> pd.Series:
    rates = clones.table("mobilebandwidth.github.io", f"data/{technology}.csv").bandwidth_Mbps
    return rates[rates > 0] * MBIT


def link(downlinks: pd.Series, joint: pd.DataFrame) -> Figures:
    """The large survey has only downloads. `joint` gives the uplink's ratio to them, and the correlations.

    Uplinks do not grow with the fastest downlinks, so none is taken to be faster than those of `joint`.
    """
    figures = spread("downlink", downlinks)
    figures["uplink"] = geometric_mean(joint.uplink) * min(
        figures["downlink"] / geometric_mean(joint.downlink), 1
    )
    figures["uplink.sigma"] = figures["downlink.sigma"]
    figures["downlink.most"] = downlinks.max()
    figures["uplink.most"] = downlinks.max() * figures["uplink"] / figures["downlink"]
    correlations = np.log(joint).corr()
    figures["correlations.uplink.downlink"] = correlations.uplink.downlink
    if "round_trip" in joint:
        figures |= spread("round_trip", joint.round_trip)
        figures |= {
            f"correlations.round_trip.{key}": correlations.round_trip[key] for key in ("uplink", "downlink")
        }
    return figures


def home_links(clones: Clones) -> pd.DataFrame:
    phones = pd.DataFrame(json.loads(clones.text("FLASH", "models/speed_distri.json"))).T
    return pd.DataFrame({"uplink": phones.up_u * 1000, "downlink": phones.down_u * 1024})


def cellular_links(clones: Clones, radio: str) -> pd.DataFrame:
    tests = clones.table("artifact", "NW-Perf-Speedtest/dataset_speedtest_ookla_full.csv")
    tests = tests[tests.radio_type.str.contains(radio)]
    links = pd.DataFrame(
        {
            "uplink": tests.uplink_Mbps * MBIT,
            "downlink": tests.downlink_Mbps * MBIT,
            "round_trip": tests.latency_ms * 1e6,
        }
    )
    return links[(links > 0).all(axis=1)]


def phone_classes(clones: Clones) -> list[Figures]:
    """FLASH timed one phone for each class, and gives each model to the class with the nearest score."""
    code = clones.text("FLASH", f"{FLASH}/device_util.py")

    def listed(before: str) -> np.ndarray:
        return np.array(json.loads(re.search(rf"{before}(\[.*?\])", code)[1]))

    def table(name: str):
        return json.loads(clones.text("FLASH", f"{FLASH}/{name}.json"))

    speeds = np.array([flops / listed(f"{task}_mean = ") * 1000 for task, flops in FLASH_BATCHES.items()])
    score_of = table("benchmark2score")
    scores = np.array(
        [score_of[name] for name in table("real2benchmark").values() if name in score_of], float
    )
    timed = np.array([score_of[name] for name in table("supported_devices")], float)
    nearest = np.abs(scores[:, None] - timed).argmin(axis=1)
    exponent = np.polyfit(np.log(timed), np.log(speeds).mean(axis=0), 1)[0]
    return [
        {
            "compute": geometric_mean(speeds[:, number]),
            "compute.sigma": exponent * np.log(scores[nearest == number]).std(),
        }
        for number in range(len(CLASSES))
    ]


def radio_tail(clones: Clones) -> float:
    """The shortest pause after which a packet usually has to wake the radio."""
    probes = clones.table("artifact", "RRC-Probe/data/S20US_162_Verizon_4G.csv").query("KeepOrDrop == 'YEP'")
    delays = probes.groupby("interval").RTT1.median()
    return delays.index[delays > 800].min() * SECOND


def phones(clones: Clones) -> dict[str, Figures]:
    lte_watts = clones.seconds_on_lte("S20UPM").groupby("direction").watts.mean()
    low_band = clones.table("artifact", "Power-Model/MI-Wild/data-processed/mn-vz-lb_combined.csv")
    nr_watts = low_band.groupby(low_band.uplink_Mbps > low_band.downlink_Mbps).hardware_power.mean() / 1000
    tail = {"radio_tail": radio_tail(clones)}
    lte = link(speed_tests(clones, "4G"), cellular_links(clones, "4G"))
    lte |= {"send_power": lte_watts.uplink, "receive_power": lte_watts.downlink} | tail
    nr = link(speed_tests(clones, "5G"), cellular_links(clones, "Low-Band"))
    nr |= {"send_power": nr_watts[True], "receive_power": nr_watts[False]} | tail
    tiers = {}
    rows = zip(CLASSES, phone_classes(clones), ("wifi4", "wifi5", "wifi6"), (lte, lte, nr), strict=True)
    for name, hardware, wifi, cellular in rows:
        home = link(speed_tests(clones, wifi), home_links(clones))
        tiers[f"{name}-wifi"] = hardware | home
        tiers[f"{name}-cellular"] = hardware | cellular
    return tiers


def microcontroller(clones: Clones, in_floats: str, with_meter: str) -> Figures:
    """Training is taken to reach the FLOP/s of inference in 32-bit floats."""

    def median(path: str, what: str) -> float:
        log = clones.text("tiny_results_v1.2", f"closed/{path}/results.txt")
        return float(re.findall(rf"Median {what} is ([\d.]+)", log)[-1])

    speeds = [
        flops * median(f"bosch/results/{in_floats}_float/{task}/performance", "throughput")
        for task, flops in TINY_FLOPS.items()
    ]
    metered = f"STMicroelectronics/results/{with_meter}/ic/energy"
    watts = median(metered, "energy cost") * 1e-6 * median(metered, "throughput")
    return {"compute": geometric_mean(speeds), "compute_power": watts}


def iot(clones: Clones) -> dict[str, Figures]:
    thesis = clones.text("masters", "thesis/v8/thesis.md")

    def modem(name: str) -> Figures:
        rates = re.search(rf"\| {name} +\| (\d+) / \d+ kbps +\| (\d+) / \d+ kbps", thesis)
        return {"uplink": int(rates[1]) * 125, "downlink": int(rates[2]) * 125}

    pings = re.findall(r"subfloat\[[^\]]*?ECL[^\]]*?(?:mean of|averages around) ([\d.]+) ?ms", thesis)
    wifi = speed_tests(clones, "wifi4")
    home = link(wifi, home_links(clones))
    limited = spread("downlink", np.minimum(wifi, MICROCONTROLLER_LIMIT * MBIT))
    uplinks = np.minimum(wifi * home["uplink"] / home["downlink"], MICROCONTROLLER_LIMIT * MBIT)
    ceilings = {f"{key}.most": MICROCONTROLLER_LIMIT * MBIT for key in ("uplink", "downlink")}
    pi_5 = geometric_mean([320 * 6e9 * macs / seconds for macs, seconds in PI_5_TRAINING])
    cortex_m4 = microcontroller(clones, "CY8CPROTO_062_4343W", "NUCLEO_L4R5ZI")
    cortex_m7 = microcontroller(clones, "NUCLEO_H7A3ZI", "NUCLEO_H7A3ZI_Q")
    round_trip = {"round_trip": geometric_mean(np.array(pings, float)) * 1e6}
    return {
        "linux-wifi": {"compute": pi_5} | home,
        "mcu-wifi": cortex_m7 | home | limited | spread("uplink", uplinks) | ceilings,
        "lte-m": cortex_m4 | modem("LTE-M") | NRF9160["lte-m"],
        "nb-iot": cortex_m4 | modem("NB-IoT") | round_trip | NRF9160["nb-iot"],
    }


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    clones = Clones(Path(sys.argv[1]))
    differing = 0
    for name, fit in {"phones": phones, "iot": iot}.items():
        fitted = fit(clones)
        for tier in load_profile(name).tiers:
            print(f"\n{name}, {tier.name}{'fitted':>{45 - len(name + tier.name)}}{'profile':>12}")
            for key, value in fitted[tier.name].items():
                stated = tier.number(key) if key in tier.figures() else np.nan
                is_shape = "sigma" in key or "correlations" in key
                agrees = np.isclose(stated, value, rtol=0.01, atol=0.01 * is_shape)
                differing += not agrees
                print(f"  {key:<33}{value:>12.3g}{stated:>12.3g}{'' if agrees else '  differs'}")
    sys.exit(f"\n{differing} figures differ from their fit." if differing else 0)


if __name__ == "__main__":
    main()
