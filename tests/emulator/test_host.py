"""These tests discover the machine's facts from files and tools that are laid out as on Linux."""

import pytest

from support.tasks import write_files
from terminalbench.emulator.facts import on_linux

BOARD = {"sys/class/dmi/id/sys_vendor": "Acme\n", "sys/class/dmi/id/product_name": "One\n"}
BATTERY = {
    "sys/class/power_supply/BAT0/type": "Battery\n",
    "sys/class/power_supply/BAT0/status": "Discharging\n",
}


@pytest.fixture
def discover(tmp_path, monkeypatch):
    def discover(files, xrandr=""):
        write_files(tmp_path, files | {"bin/xrandr": f"#!/bin/sh\necho '{xrandr}'\n"})
        (tmp_path / "bin/xrandr").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        return {name: fact.get("value") for name, fact in on_linux(tmp_path).items()}

    return discover


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (BOARD | {"proc/cpuinfo": "model name\t: Z80\n"}, ("Acme One / Z80", "ac", False)),
        (BOARD | BATTERY, ("Acme One", "battery", None)),
        (BOARD | {"proc/cpuinfo": "flags\t: fpu hypervisor\n"}, ("Acme One", None, None)),
        ({"sys/firmware/acpi/platform_profile": "low-power\n"}, (None, None, True)),
    ],
)
def test_only_what_the_machine_tells_is_known(discover, files, expected):
    found = discover(files)
    assert (found["machine_model"], found["power_source"], found["low_power_mode"]) == expected


@pytest.mark.parametrize(
    ("listed", "rate"), [("60.00*+ 59.90*", 60), ("60.00*+ 59.89*", None), ("60.00 +", None)]
)
def test_displays_have_one_rate_if_the_gate_would_take_them_as_equal(discover, listed, rate):
    assert discover({}, listed)["display_refresh_hz"] == rate
