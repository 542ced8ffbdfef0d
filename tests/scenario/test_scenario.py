import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from support import DIGITS, TIMING

from fedsim import InputError
from fedsim.scenario.files import builtin_scenarios, read_toml
from fedsim.scenario.load import load_scenario, parse_overrides, scenario_values
from fedsim.scenario.units import ENERGY, POWER, RATE, SIZE, TIME


@pytest.mark.parametrize(
    ("dimension", "text", "value"),
    [
        (SIZE, "1 kB", 1000),
        (SIZE, "1 KB", 1000),
        (SIZE, "1KiB", 1024),
        (RATE, "8 Mbit/s", 10**6),
        (RATE, "8 mbps", 10**6),
        (RATE, "1 MB/s", 10**6),
        (TIME, "1.5 Hours", 5400 * 10**9),
        (TIME, " 15 min ", 900 * 10**9),
        (POWER, "1 MW", 10**6),
        (POWER, "1 mW", 0.001),
        (POWER, "1 mw", 0.001),
        (ENERGY, "1 MWh", 3600 * 10**6),
        (ENERGY, "1 kWh", 3600 * 1000),
        (ENERGY, "1 mwh", 3.6),
    ],
)
def test_units(dimension, text, value):
    assert dimension.parse(text) == value


@pytest.mark.parametrize("text", ["8 MBps", "8 MBPS", "8 Mb/s", "8 mb/s"])
def test_a_rate_that_may_be_bits_or_bytes_is_refused(text):
    with pytest.raises(ValueError, match="Mbit/s"):
        RATE.parse(text)


@given(st.integers(0, 10**15))
def test_quantities_survive_being_stored(value):
    for dimension in (TIME, SIZE, RATE):
        assert dimension.parse(dimension.format(value)) == value


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("server.cohrt=5", "server: unknown key 'cohrt'; did you mean 'cohort'"),
        ("sever.cohort=5", "did you mean 'server'"),
        ("server.deadline=60", "server.deadline: 60 is not a duration with a unit"),
        ("server.deadline=60 MB", "server.deadline: 'MB' is not a unit of duration"),
        ("server.deadline=1,5 min", "comma"),
        ("server.deadline=-1 s", "negative"),
        ("server.cohort=0", "server.cohort: should be greater than or equal to 1"),
        ("server.cohort=true", "server.cohort: must be a number"),
        ("server.cohort=5000", r"server.cohort \(5000\) is more than population.size"),
        ("server.min_updates=11", "min_updates"),
        ("training.learning_rate=nan", "training.learning_rate"),
        ("population.availability=durnal", "did you mean 'diurnal'"),
        ("population.availability=missing.csv", "missing.csv does not exist"),
        ("population.profile=phone", "did you mean 'phones'"),
        ("task.model={kind='size'}", "task.model.bytes: is required"),
        ("task.model={kind=size}", "not a valid TOML value"),
        ("run.broker=mosquito", "did you mean 'mosquitto'"),
        ("stop.accuracy=0.9", "timing-only"),
        ("stop=3", "stop: should be a table"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_a_wrong_key_is_named(assignment, message):
    with pytest.raises(InputError, match=message):
        load_scenario(TIMING, parse_overrides([assignment]))


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    for folder in ("beside", "working"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "trace.csv").touch()
    monkeypatch.chdir(tmp_path / "working")
    file = tmp_path / "beside" / "scenario.toml"
    file.write_text(tomli_w.dumps(TIMING | {"population": {"size": 100, "availability": "trace.csv"}}))
    assert load_scenario(file).population.availability.path.parent.name == "beside"
    overridden = load_scenario(file, {"population.availability": "trace.csv"})
    assert overridden.population.availability.path.parent.name == "working"


def test_an_option_can_be_set_on_a_trace_that_is_named_by_its_folder(tmp_path):
    (tmp_path / "logs").mkdir()
    file = tmp_path / "scenario.toml"
    file.write_text(tomli_w.dumps(TIMING | {"population": {"size": 100, "availability": "logs"}}))
    trace = load_scenario(file, {"population.availability.time_zone": "UTC"}).population.availability
    assert (trace.path, trace.time_zone) == (tmp_path / "logs", "UTC")


@pytest.mark.parametrize("name", builtin_scenarios())
def test_a_resolved_scenario_reads_back_the_same(name, tmp_path):
    scenario = load_scenario(name)
    (tmp_path / "stored.toml").write_text(tomli_w.dumps(scenario_values(scenario)))
    assert scenario_values(load_scenario(tmp_path / "stored.toml")) == read_toml(tmp_path / "stored.toml")


def test_a_plug_ins_options_are_plain_text():
    selector = load_scenario(TIMING, {"server.selector": {"kind": "a:B", "tiers": ["low"]}}).server.selector
    assert type(selector.model_extra["tiers"][0]) is str


@pytest.mark.parametrize("url", ["mqtt://me:#Secret@host", "mqtt://me:12/Secret@host", "me:Secret@host:1883"])
def test_a_password_that_breaks_its_url_is_refused_and_not_shown(url):
    with pytest.raises(InputError, match=r"run\.broker") as refusal:
        load_scenario(TIMING, {"run.broker": url})
    assert "Secret" not in str(refusal.value)


@pytest.mark.parametrize("rate", ["8 Mib/s", "8 Mb/S", "8 kib/s"])
def test_bits_are_never_taken_for_bytes(rate):
    with pytest.raises(InputError, match="not a unit"):
        load_scenario(TIMING, {"network.server_ingress": rate})


def test_one_quota_of_a_preset_can_be_changed():
    keys = {"network.broker_limits": "aws-iot", "network.broker_limits.publishes_per_second": 7}
    limits = load_scenario(TIMING, keys).network.broker_limits
    assert (limits.throughput, limits.publishes_per_second) == (512 * 1024, 7)


def test_a_scenario_that_is_loaded_again_has_not_chosen_its_label(tmp_path):
    (tmp_path / "t.csv").touch()
    first = load_scenario(DIGITS, {"task.dataset": {"kind": "table", "path": str(tmp_path / "t.csv")}})
    assert not load_scenario(first, {"seed": 2}).task.dataset.states("label")
    assert load_scenario(load_scenario(first, {"task.dataset.label": "label"})).task.dataset.states("label")


def test_an_outage_in_a_zone_without_devices_gets_a_note(simulate):
    outages = [{"start": "1 s", "duration": "1 s", "time_zones": [zone]} for zone in (0, 5)]
    notes = simulate(TIMING, {"outages": outages}).summary["notes"]
    assert [note[:24] for note in notes if "Outage" in note] == ["Outage 2 cuts off nobody"]
