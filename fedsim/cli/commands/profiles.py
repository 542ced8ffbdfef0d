"""`fedsim profiles`: shows profiles, capacity tables and link logs just as a run would read them."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedsim.cli.options import FigureOption, file_settings
from fedsim.errors import InputError, suggest
from fedsim.results.outputs import FIGURE_SUFFIXES, check_output, write_figure, write_output
from fedsim.text import printable

if TYPE_CHECKING:
    from fedsim.scenario.world.profile import Profile
    from fedsim.world.profiles.facts import Range


class Direction(StrEnum):
    uplink = "uplink"
    downlink = "downlink"


def _print_medians(profile: "Profile", ranges: list[dict[str, "Range"]]) -> None:
    from fedsim.world.profiles.facts import rounded

    def line(name: str, share: str, *cells: str) -> None:
        print(f"  {name:<16}{share:>6}" + "".join(f"{cell:>13}" for cell in cells))

    keys = ("compute", "uplink", "downlink", "round_trip", "memory")
    line("tier", "share", *keys)
    for tier, found in zip(profile.tiers, ranges, strict=True):
        line(tier.name, f"{tier.share:.0%}", *(rounded(found[k].median, found[k].dimension) for k in keys))


def _text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items() if item is not None)
    return str(value)


def _print_figures(profile: "Profile", ranges: list[dict[str, "Range"]]) -> None:
    for tier, found in zip(profile.tiers, ranges, strict=True):
        print(f"\n{printable(tier.name)}")
        origins = tier.origins()
        spelled = tier.model_dump(mode="json")
        for key, hazard in (("dropout", tier.dropout.per_second), ("disconnects", tier.disconnects)):
            spelled[key] = f"{hazard * 3600:.3g}/h" if hazard else spelled[key]
        table = origins.pop("capacity", None)
        origins |= {
            key: table if each.measured else None for key, each in found.items() if key not in origins
        }
        for key, source in origins.items():
            value = found.get(key, spelled[key])
            ends = (tier.ranges or {}).get(key)
            assumed = f"assumed, within {ends[0]} to {ends[1]}" if ends else "assumed"
            print(printable(f"  {key:<16}{_text(value):<52} {f'measured: {source}' if source else assumed}"))


def _print_link_log(path: Path, direction: str, assignments: list[str]) -> None:
    from fedsim.scenario.tables import validate
    from fedsim.scenario.world.measurements import TracedLink
    from fedsim.world.network.link_logs import read_link_log
    from fedsim.world.profiles.facts import describe

    settings = validate(TracedLink, file_settings(assignments) | {"trace": path}, "", Path.cwd())
    print(*describe(read_link_log(path, settings, direction)), sep="\n")


def _load(name: str, assignments: list[str] | None) -> "Profile":
    from fedsim.scenario.tables import validate
    from fedsim.scenario.world.measurements import Capacity
    from fedsim.scenario.world.profile import load_profile, profile_of_table

    if not assignments:
        return load_profile(name)
    if not Path(name).is_file() or name.lower().endswith(".toml"):
        raise InputError(
            "--set says how to read a capacity table or a link log; a profile holds its own keys"
        )
    return profile_of_table(validate(Capacity, file_settings(assignments) | {"path": name}, "", Path.cwd()))


def _write(profile: "Profile", pattern: str, out: Path) -> None:
    import tomli_w

    from fedsim.world.profiles.subset import tiers_matching

    check_output(out, [".toml"])
    if out.exists():  # it is there to be edited
        raise InputError(f"{out}: already exists")
    tiers = tiers_matching(profile, pattern)
    write_output(out, tomli_w.dumps({"tiers": tiers}).encode())
    shares = ", ".join(f"{tier['name']} {tier['share']:.0%}" for tier in tiers)
    print(printable(f"Wrote {out}: {shares}."))


def command(
    profile: Annotated[
        str | None,
        typer.Argument(help="A built-in profile, a profile's file, a capacity table or a link log."),
    ] = None,
    link: Annotated[Direction | None, typer.Option(help="Read the file as a log of this link.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="How to read a table or log, such as columns.uplink=tx."
        ),
    ] = None,
    figure: FigureOption = None,
    out: Annotated[Path | None, typer.Option(help="Write the profile to this TOML file, to edit.")] = None,
    tiers: Annotated[
        str, typer.Option(help="With --out: only the tiers that match, such as '*-wifi'.")
    ] = "*",
) -> None:
    """List the built-in device profiles, or show one profile's figures and their sources."""
    from fedsim.scenario.files import builtin_profiles
    from fedsim.world.profiles.facts import tier_ranges

    if link:
        if profile is None or figure:
            raise InputError("--link needs a link log's file, and draws no figure")
        _print_link_log(Path(profile), link.value, assignments or [])
        return
    if figure:
        check_output(figure, FIGURE_SUFFIXES)
    builtins = builtin_profiles()
    plotted = {}
    if profile and profile.lower() in builtins:
        profile = profile.lower()
    elif profile and not Path(profile).exists():
        raise InputError(f"{profile} is not a file or a built-in profile; {suggest(profile, builtins)}")
    if out or tiers != "*":
        if not (profile and out):
            raise InputError("--out and --tiers write one profile to a file: give its name and --out")
        return _write(_load(profile, assignments), tiers, out)
    for name in [profile] if profile else builtins:
        loaded = _load(name, assignments)
        ranges, lines = tier_ranges(loaded)
        plotted[name] = {tier.name: found for tier, found in zip(loaded.tiers, ranges, strict=True)}
        print(printable(": ".join(filter(None, (Path(name).name, loaded.description)))))
        (_print_figures if profile else _print_medians)(loaded, ranges)
        print(*map(printable, lines), "", sep="\n")
    if profile:
        print("Brackets hold the middle 80% of a tier's devices.")
    else:
        print("These are medians. `fedsim profiles NAME` shows every figure, and whether it was measured.")
    if figure:
        from fedsim.results.report.world_plots import plot_profiles

        write_figure(figure, plot_profiles(plotted))
