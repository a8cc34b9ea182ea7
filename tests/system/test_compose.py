"""What compose makes of our files, as on a fresh clone."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from anycard import profiles
from anycard.images import recipe
from support.containers import output

DEVICES = {"xpu": ["/dev/dri"], "rocm": ["/dev/kfd", "/dev/dri"]}
ALLOWED = {"devices", "group_add", "deploy"}


@pytest.fixture(scope="module", autouse=True)
def compose():
    if subprocess.run("docker compose version", shell=True, capture_output=True).returncode:
        pytest.skip("docker compose is not installed (.ci/run provides it)")


def services(*options, env_file=os.devnull, **variables):
    env = {
        name: os.environ[name] for name in ("PATH", "HOME", "DOCKER_CONFIG") if name in os.environ
    }
    command = ["docker", "compose", f"--env-file={env_file}", *options, "config", "--format=json"]
    return json.loads(output(*command, env=env | variables))["services"]


def server(env_file=os.devnull, **variables):
    return services(env_file=env_file, **variables)["server"]


@pytest.mark.parametrize("engine", ["docker", "podman"])
@pytest.mark.parametrize("target", recipe.PLATFORMS)
def test_each_target_adds_only_devices_groups_and_shared_memory(target, engine):
    cpu, own = server(), server(TARGET=target, CONTAINER_ENGINE=engine)
    assert own["image"] == f"anycard:{target}"
    assert set(own) - set(cpu) <= ALLOWED
    for key in set(cpu) - {"image", "shm_size", "volumes", "environment"}:
        assert own[key] == cpu[key], key
    if target in DEVICES:
        assert [device["source"] for device in own["devices"]] == DEVICES[target]
        assert all(
            g.isdecimal() if engine == "docker" else g == "keep-groups" for g in own["group_add"]
        )
    elif target != "cpu":
        assert "nvidia" in json.dumps(own["deploy" if engine == "docker" else "devices"])


@pytest.mark.parametrize("target", recipe.PLATFORMS)
def test_each_profile_on_each_target(target):
    for name in profiles.available():
        assert server(TARGET=target, PROFILE=name)["environment"]["PROFILE"] == name


def test_the_recorded_target_is_the_default(tmp_path):
    (tmp_path / ".env").write_text("TARGET=rocm\nRENDER_GID=109\nVIDEO_GID=39\n")
    own = server(tmp_path / ".env")
    assert (own["image"], own["group_add"]) == ("anycard:rocm", ["109", "39"])


def test_the_server_is_told_where_it_is_published():
    for bind, variables in (("127.0.0.1", {}), ("0.0.0.0", {"BIND": "0.0.0.0"})):
        own = server(**variables)
        assert own["ports"][0]["host_ip"] == own["environment"]["ANYCARD_PUBLISHED_ON"] == bind


def test_monitoring_is_optional_and_stays_on_loopback():
    assert list(services()) == ["server"]
    found = services("--profile=monitoring", BIND="0.0.0.0")
    for name in ("prometheus", "grafana"):
        assert [port["host_ip"] for port in found[name]["ports"]] == ["127.0.0.1"]
        files = [Path(one["source"]) for one in found[name]["volumes"] if one["type"] == "bind"]
        assert files and all(file.exists() for file in files)


def test_a_node_uses_the_hosts_network_and_stays_on_loopback():
    files = "--file=compose.yaml", "--file=compose/nodes.yaml"
    own = services(*files, NODE_RANK="1", HEAD="192.0.2.1")["server"]
    assert (own["network_mode"], own.get("ports")) == ("host", None)
    assert own["command"][:3] == ["serve", "--host", "127.0.0.1"]
