import pathlib
import subprocess
import sys
import time

import pytest
import softib


def is_active(fabric, **where):
    return "PORT_ACTIVE" in fabric.run("ibv_devinfo", "-d", "softib0", **where).stdout


def test_a_fault_lasts_for_its_block(softib_fabric):
    with softib_fabric.fault("link-down", "softib0:1"):
        assert not is_active(softib_fabric)
    assert is_active(softib_fabric)


def test_a_fault_may_end_before_its_block(softib_fabric):
    with softib_fabric.fault("link-down", "softib0:1", for_="1ms"):
        while not is_active(softib_fabric):
            pass
    assert is_active(softib_fabric)


@pytest.mark.softib(hosts=2, adapter="connectx-6")
def test_a_cluster_outlives_a_crash_of_its_first_host(softib_fabric):
    sleeper = softib_fabric.start("sh", "-c", "echo; sleep 100", host="host0")
    sleeper.stdout.readline()
    with softib_fabric.fault("host-crash", "host0"):
        assert sleeper.wait(timeout=30) != 0
        assert softib_fabric.run("hostname", host="host1").stdout == "host1\n"
    assert [adapter["name"] for adapter in softib_fabric.status()["adapters"]] == ["mlx5_0"] * 2


def test_words_stay_words_and_zero_is_a_seed(softib_fabric):
    done = softib_fabric.run("sh", "-c", 'echo "$0" $SOFTIB_STRICT', "$(a) 'b'", strict=0)
    assert done.stdout == "$(a) 'b' 0\n"


def test_a_fault_may_have_no_target(softib_fabric):
    with softib_fabric.fault("fail-call", verb="ibv_open_device", errno="EMFILE"):
        assert softib_fabric.run("ibv_devinfo", check=False).returncode != 0


def test_variables_reach_the_program_and_do_not_lose_the_fabric(softib_fabric, monkeypatch, tmp_path):
    monkeypatch.setenv("SOFTIB_DIR", str(tmp_path))
    with softib_fabric.fault("link-down", "softib0:1"):
        done = softib_fabric.run("sh", "-c", "echo $WORD; ibv_devinfo", env={"WORD": "a", "TMPDIR": "/"})
    assert done.stdout.startswith("a\n") and "PORT_DOWN" in done.stdout


def test_words_that_are_joined_or_nested_are_refused(softib_fabric):
    with pytest.raises(TypeError, match=r"\['--sm', 'none'\]"):
        softib.Fabric(options="--sm none")
    with pytest.raises(TypeError, match="not one string"):
        softib_fabric.run("true", options="--explain")
    with pytest.raises(TypeError, match="an argument of its own"):
        softib_fabric.run(["ibv_devinfo", "-v"])


def test_failures_say_why(softib_fabric):
    with pytest.raises(softib.CommandError, match="nowhere.toml.*No such file"):
        softib.Fabric(topology="nowhere.toml")
    with pytest.raises(softib.CommandError, match="no-such-kind"):
        softib_fabric.fault("no-such-kind", "softib0").__enter__()
    with pytest.raises(subprocess.TimeoutExpired):
        softib_fabric.run("sleep", 100, timeout=0.1)
    assert softib_fabric.run("false", check=False).returncode == 1
    softib_fabric.close()
    with pytest.raises(ValueError, match="closed"):
        softib_fabric.run("true")


def test_a_fabric_ends_with_a_process_that_is_killed():
    script = "import os, softib; print(softib.Fabric().name, flush=True); os.kill(os.getpid(), 9)"
    name = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False, text=True).stdout
    assert name.startswith("python-")
    status = [softib.executable(), "status", "--fabric", name.strip()]
    deadline = time.monotonic() + 30
    while subprocess.run(status, capture_output=True, check=False).returncode == 0:
        assert time.monotonic() < deadline


@pytest.mark.softib(hosts=2)
def test_the_manuals_example(softib_fabric):
    page = (pathlib.Path(__file__).parents[2] / "docs/python.md").read_text()
    names = {}
    exec(page.split("```python\n")[1].split("```")[0], names)  # noqa: S102
    names["test_the_port_follows_its_link"](softib_fabric)
