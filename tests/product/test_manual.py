"""The manual's links lead somewhere, and its examples and commands run."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from support import DIGITS, ROOT, SHARED, needs_shared

from fedsim.scenario.load import load_scenario
from fedsim.scenario.reference import key_reference
from fedsim.scenario.tables import validate
from fedsim.scenario.world.profile import Tier

FILES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md")]
PAGES = {path.stem: path for path in FILES}
TUTORIALS = sorted(page for page, path in PAGES.items() if path.parent.name == "tutorials")
GUIDES = sorted(PAGES.keys() - TUTORIALS)
TIER = {"name": "t", "share": 1, "compute": "1 GFLOP/s", "uplink": "1 MB/s", "downlink": "1 MB/s"}
DATASETS = {
    "activity": "wisdm/wisdm-watch-accel.txt.gz",
    "next-word": "tiny-shakespeare/input.txt",
    "speakers": "fsdd/fsdd-1200.zip",
}
# These install, measure, or stand for a command on another machine.
NOT_RUN = re.compile(r"^(sudo )?(make|pip|python) |SCENARIO|example\.org|scenario\.toml --", re.MULTILINE)
END_BACKGROUND_JOBS = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"
# Plans, and runs without a stated end, are cut short.
PRELUDE = """
fedsim() {
  case "$*" in
    plan*) command fedsim "$@" --samples 4 ;;
    *stop.rounds*) command fedsim "$@" ;;
    run*) command fedsim "$@" $DATASET --set stop.rounds=2 --set report.enabled=false ;;
    baseline*) command fedsim "$@" $DATASET --epochs 1 ;;
    *) command fedsim "$@" ;;
  esac
}
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    return "".join(block for block in blocks(page, "sh") if not NOT_RUN.search(block))


def shell(script, folder, **variables):
    """What the script printed. It stops at the first command that fails."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    ended = subprocess.run(
        ["bash", "-ec", END_BACKGROUND_JOBS + script],
        cwd=folder,
        env=os.environ | {"PATH": path, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert ended.returncode == 0, ended.stdout
    return ended.stdout


def steps(tutorial):
    """What a reader does with each block, as shell commands: saves it, or runs it."""
    pattern = r"(?:Save \w+ as `(\S+)`:\n\n)?```(\w+)\n(.*?)```"
    for file, language, block in re.findall(pattern, PAGES[tutorial].read_text(), re.DOTALL):
        if file:
            yield f"cat > {file} <<'END'\n{block}END\n"
        elif language == "python":
            yield f"python <<'END'\n{block}END\n"
        elif language == "sh" and not block.startswith("make "):
            yield block


def without_figures(text):
    return " ".join(re.sub(r"\d[\d.,]*", "N", text).split())


def test_no_two_pages_share_a_name():
    assert len(PAGES) == len(FILES)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_key_reference_is_current():
    assert PAGES["keys"].read_text().strip() == key_reference().strip()


def test_the_readme_shows_the_lines_that_the_example_adds():
    added = re.findall(r"(.*)  # \+$", (ROOT / "examples/train_digits.py").read_text(), re.MULTILINE)
    assert [line for line in blocks("README", "python")[0].splitlines() if line] == added


@pytest.mark.parametrize("page", [page for page in GUIDES if blocks(page, "toml") and page != "deployment"])
def test_keys_in_examples_are_valid(page):
    for example in map(tomllib.loads, blocks(page, "toml")):
        if "availability" in example:
            example = {"population": example}
        if example.keys() <= Tier.model_fields.keys() or "tiers" in example:
            for tier in example.get("tiers", [example]):
                assert validate(Tier, TIER | tier, "example", ROOT, stored=True).share > 0
        else:
            tables = {
                name: DIGITS.get(name, {}) | table if isinstance(table, dict) else table
                for name, table in example.items()
            }
            if page == "vertical":
                tables["task"] = example["task"]
            assert load_scenario(DIGITS | tables, stored=True).stop.rounds


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[needs_shared] if page in DATASETS else [])
        for page in GUIDES
        if commands(page)
    ],
)
def test_commands_run(page, tmp_path, preloaded):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "phones.json").write_text('{"a": [[0, 40000], [90000, 160000]], "b": [[5000, 170000]]}')
    pd.DataFrame(
        {"device": list("aab"), "start": [0, 90_000, 5000], "end": [40_000, 160_000, 170_000]}
    ).to_csv(tmp_path / "phones.csv", index=False)
    dataset = (
        f"--set task.dataset.path={SHARED / 'data/datasets' / DATASETS[page]}" if page in DATASETS else ""
    )
    shell(PRELUDE + commands(page), tmp_path, DATASET=dataset)


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_can_be_followed(page, tmp_path, preloaded):
    printed = without_figures(shell("".join(steps(page)), tmp_path))
    for shown in blocks(page, "text"):
        assert without_figures(shown.splitlines()[0]) in printed


@pytest.mark.slow
def test_python_examples_run(tmp_path, monkeypatch, preloaded):
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in ("running", "results", "profiles", "api", "local-training"):
        for block in blocks(page, "python"):
            exec(block, names)
        if page == "profiles":
            assert names["wasted_joules"] == pytest.approx(names["run"].summary["joules_wasted"])
    assert (tmp_path / "timeline.pdf").exists()
