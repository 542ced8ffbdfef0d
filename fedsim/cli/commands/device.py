"""`fedsim device`: takes part in a served run. Its arguments are checked before it connects."""

from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.live import AccessOption, act_as_service
from fedsim.cli.options import ScenarioArgument, SetOption, read_scenario
from fedsim.errors import FedsimError, InputError


def command(
    scenario: ScenarioArgument,
    assignments: SetOption = None,
    access: AccessOption = None,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="This device's own examples.")] = None,
    schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `fedsim data schema`, where the task needs it.")
    ] = None,
    number: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Without --data, train on device N's share of the dataset."),
    ] = None,
    tier: Annotated[str, typer.Option(metavar="NAME", help="The kind of device, for the server.")] = "device",
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Counts its attempts. Default: beside --data, or in runs/devices/."
        ),
    ] = None,
    time_zone: Annotated[
        float | None,
        typer.Option(
            min=-12, max=14, metavar="HOURS", help="East of UTC. Default: the system's standard time."
        ),
    ] = None,
    eligible: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Train only while this command exits with 0.")
    ] = None,
) -> None:
    """Take part in a served run as one real device."""
    # A device with its own data need not have the server's files.
    loaded = read_scenario(scenario, assignments, stored=data is not None)
    if number is None and (data is None or loaded.population.addressable):
        raise InputError("give --number: it names this device" if data else "give --data, or --number")
    if number is not None and number >= loaded.population.size:
        raise InputError(f"--number must be below population.size ({loaded.population.size:,})")

    from fedsim.runtime.deploy.device.client import DeviceClient, require_url, run_until_stopped
    from fedsim.runtime.deploy.device.local_work import LocalWork
    from fedsim.runtime.deploy.device.state import StoredDeviceState
    from fedsim.runtime.deploy.device.traits import eligibility_command, traits_of
    from fedsim.runtime.mqtt.access import load_access
    from fedsim.runtime.setup import set_up

    traits = traits_of(loaded, tier, time_zone)
    is_eligible = None if eligible is None else eligibility_command(eligible)
    broker = load_access(access, loaded)
    run = loaded.deployment.name
    require_url(broker)
    if data:
        work = LocalWork.on_own_data(loaded, data, schema, number or 0, tier)
        state = state or data.resolve().with_name(f"{data.resolve().name}.{run}.state")
    else:
        work = LocalWork.on_share(set_up(loaded, deployed=True), number or 0, tier)
        state = state or Path("runs", "devices", f"{run}-{number}.state")
    act_as_service()
    try:
        with StoredDeviceState(loaded, state) as stored:
            client = DeviceClient(work, broker, stored, traits, is_eligible)
            print(run_until_stopped(lambda: client.run(tests_broker=True)))
    except OSError as error:
        raise FedsimError(f"{error.filename or state}: {error.strerror or error}") from error
