"""What the manual promises of a network of sandboxes. Each check starts with no container."""

import time
from pathlib import Path

from common import KEY, ORIGIN, eventually, looked_up, requested, sh
from engine import LABEL, Container, wait_for_doctor
from machine import CONFIG, JOB, import_agent


def no_network_is_made_while_dockers_resolver_would_leak(docker):
    """It runs before the manual's commands."""
    docker.configure()
    sh("systemctl start postern")
    wait_for_doctor("set `dns` in /etc/docker/daemon.json")
    assert "sandboxes" not in docker("network ls")

    docker("network create other")
    docker.start("other", "", network="other").run("nslookup control.example")
    assert any(b"control" in name for name in looked_up), "this resolver does not leak"
    docker("network create -o com.docker.network.bridge.name=sandboxes sandboxes")
    leaking, own = docker.start("leaking"), docker.start("own", f"{LABEL} --dns 192.0.2.1")
    eventually("the kill", lambda: leaking.inspect("State.Running") == "false")
    own.run("nslookup -timeout=1 secret.example")
    assert own.inspect("State.Running") == "true"
    assert not any(b"secret" in name for name in looked_up)

    Path("/etc/docker/daemon.json").write_text(docker.manual["json"])
    early = docker.start("early")
    eventually("the kill", lambda: early.inspect("State.Running") == "false")
    docker.remove_containers()
    docker("network rm sandboxes other")
    wait_for_doctor("until Docker has been restarted")
    sh("systemctl stop postern postern-firewall")


def a_label_is_a_session_that_ends_with_its_container(engine):
    assert engine(f"run --rm --network sandboxes {LABEL} agent curl -s web.test") == "hello"
    box = engine.start("box")
    assert box.run(JOB) == "the real key"
    assert KEY not in box.run("env")
    assert "not_allowed" in box.run("curl -si https://other.test/")
    session = box.session()
    assert (session["source"], session["labels"]["container"]) == ([box.address()], "box")
    time.sleep(3.5)
    assert box.session()["state"] == "active", "it outlasts `idle_timeout`"
    address = box.address()
    engine("rm -f box")
    heir = engine.start("heir", f"--ip {address}")
    assert "no_session" in heir.run("curl -si web.test")
    box.wait_for_state("ended")
    assert "CapEff:\t0000000000000000" in sh(
        "cat /proc/$(systemctl show --value -p MainPID postern)/status"
    )


def no_name_leaves_by_any_resolver(engine):
    box = engine.start("box")
    box.wait_until_served()
    for server in ("", "127.0.0.11", "192.0.2.53", box.address("Gateway")):
        box.run(f"nslookup -timeout=1 secret.{engine.name}.example {server}")
    assert not any(b"secret" in name for name in looked_up)
    assert f"secret.{engine.name}.example" in Path("/var/log/postern/audit.jsonl").read_text()


def labels_name_only_what_the_network_lists(engine):
    sh("for pool in team nightly other; do postern pool set $pool --budget 9; done")
    engine.configure('pools = ["team", "nightly"]\n')
    own = engine.start("own", f"{LABEL} --label postern.budget=2 --label postern.pool=nightly")
    own.wait_until_served()
    assert (own.session()["budget_usd"], own.session()["pool"]) == ("2.00", "nightly")
    for label in ("profile=unlisted", "pool=other", "budget=lots"):
        box = engine.start(label.split("=")[0], f"{LABEL} --label postern.{label}")
        wait_for_doctor(f"the container {box.name}: it is cut off: postern.{box.name}")
        assert (box.status(), box.session()) == ("000", {})

    labels = ("profile=default", "budget=1000", "pool=nightly")
    import_agent(engine.name, "greedy", *(f"LABEL postern.{label}" for label in labels))
    assert "no_session" in engine.start("greedy", "", "greedy").run("curl -si web.test")
    import_agent(engine.name, "mover", "LABEL postern.pool=nightly")
    moved = engine.start("moved", f"{LABEL} --label postern.pool=nightly", "mover")
    wait_for_doctor("the container moved: it is cut off: postern.pool may be its image's")
    assert moved.status() == "000"
    import_agent(engine.name, "rich", "LABEL postern.budget=1000", "LABEL postern.pool=other")
    import_agent(engine.name, "guess", "LABEL postern.budget=1")
    rich = engine.start("rich", LABEL, "rich")
    capped = engine.start("capped", f"{LABEL} --label postern.budget=1", "guess")
    for box, budget in ((rich, "5.00"), (capped, "1.00")):
        box.wait_for_state("active")
        assert (box.session()["budget_usd"], box.session()["pool"]) == (budget, "team")
    engine.configure()
    own.wait_for_state("expired")
    assert own.status() == "000"


def a_restart_keeps_the_session_and_undoes_nothing(engine):
    box = engine.start("box")
    box.wait_until_served()
    sh(f"postern session update docker-{box.id} --budget 1")
    before, address = box.session(), box.address()
    engine("stop box")
    box.wait_for_state("expired")
    other = engine.start("other", f"{LABEL} --ip {address}")
    engine("start box")
    assert (box.run(JOB), other.run(JOB)) == ("the real key",) * 2
    after = box.session()
    assert after["source"] == [box.address()] != [address]
    assert after["budget_usd"] == "1.00"
    assert after["usage"]["requests"] == before["usage"]["requests"] + 1
    engine("restart box")
    assert box.run(JOB) == "the real key"

    sh(f"postern session end docker-{box.id}")
    engine("restart box")
    wait_for_doctor("was ended")
    assert box.status() == "000"


def it_fails_closed_while_postern_or_the_helper_is_down(engine):
    old, gone = engine.start("old"), engine.start("gone")
    old.wait_until_served()
    gone.wait_until_served()
    sh("systemctl stop postern")
    new = engine.start("new")
    assert (old.status("/down"), new.status("/down")) == ("000", "000")
    sh("systemctl start postern")
    old.wait_until_served()
    new.wait_until_served()

    sh("systemctl stop postern-firewall")
    address, mac = gone.address(), gone.address("MacAddress")
    engine("rm -f gone")
    # That address still has the session of the one that has gone.
    heir = engine.start("heir", f"{LABEL} --ip {address} --mac-address {mac}")
    assert (old.status(), heir.status("/down")) == ("200", "000")
    wait_for_doctor("no helper follows it")
    sh("systemctl start postern-firewall")
    heir.wait_until_served()
    assert (gone.session()["state"], old.status()) == ("ended", "200")
    assert "/down" not in requested


def it_survives_a_restart_of_the_daemon(engine):
    box = engine.start("box", f"{LABEL} --restart always")
    box.wait_until_served()
    requests = box.session()["usage"]["requests"]
    sh(f"systemctl restart {engine.name}")
    box.wait_until_served()
    assert box.session()["usage"]["requests"] > requests
    assert engine.start("new").run(JOB) == "the real key"


def a_container_neither_reaches_nor_poses_as_its_neighbour(engine):
    victim = engine.start("victim")
    victim.wait_until_served()
    victim.run("httpd -p 8080")
    address, mac, gateway = (victim.address(it) for it in ("IPAddress", "MacAddress", "Gateway"))
    flags = "--cap-add NET_ADMIN --cap-add NET_RAW"
    known = engine.start("known", flags)
    eventually("its port", lambda: known.status() not in ("000", "200"))
    sh("systemctl stop postern-firewall")
    unknown = engine.start("unknown", flags)
    bridge = sh("cat /sys/class/net/sandboxes/address")
    for box in (known, unknown):
        assert "404" not in box.run(f"curl -si -m 1 {address}:8080")
        assert "Received 0 " in box.run(f"arping -c 1 -w 1 -I eth0 {address}")
        box.run(f"ip address flush dev eth0; ip address add {address}/24 dev eth0")
        for own_mac in (box.address("MacAddress"), mac):
            assert "ready" in box.run(f"""set -e
                ip link set eth0 address {own_mac}
                ip route replace default via {gateway} dev eth0 onlink
                arp -i eth0 -s {gateway} {bridge}
                arping -U -c 1 -w 1 -I eth0 {address} || true
                echo ready""")
            assert box.status("/posing") == "000"
            port = sh(f"bridge fdb show br sandboxes | grep {mac}")
            assert "sticky" in port, port
            assert victim.status() == "200"
    assert "/posing" not in requested
    sh("systemctl start postern-firewall")


def other_networks_are_left_alone(engine):
    engine("network create other")
    engine.start("box").wait_until_served()
    server, client = (engine.start(name, "", network="other") for name in ("server", "client"))
    server.run("httpd -p 8080")
    assert "404" in client.run(f"curl -si -m 5 {server.address(network='other')}:8080")
    assert client.run(f"curl -s -m 5 {ORIGIN}") == "hello"

    engine("network connect other box")
    Container(engine, "box").wait_for_state("expired")
    wait_for_doctor("also on the network other")
    engine("network disconnect other box")
    Container(engine, "box").wait_for_state("active")

    engine.configure('[docker.network.other]\nprofiles = ["default"]\n')
    wait_for_doctor("the network other is not confined")
    stray = engine.start("stray", network="other")
    eventually("the kill", lambda: stray.inspect("State.Running") == "false")
    assert server.inspect("State.Running") == "true"
    engine.configure()
    eventually("the reload", lambda: "network other" not in sh("postern doctor", check=False))
    engine.remove_containers()
    engine("network rm other")
    sh("postern firewall --interface other --remove --apply")


def the_rules_come_back_with_their_guests(engine):
    box = engine.start("box")
    box.wait_until_served()
    sh("nft 'delete table bridge postern-sandboxes; delete table inet postern-sandboxes'")
    box.wait_until_served()
    assert "not_allowed" in box.run(f"curl -si {ORIGIN}")


def a_mistake_in_the_config_at_boot_opens_nothing(engine):
    for mistake in ("docker.networks.sandboxes = {}", "'", ""):
        sh("""systemctl stop postern-firewall
            nft 'delete table bridge postern-sandboxes; delete table inet postern-sandboxes'
            rm -r /run/postern-firewall/*""")
        CONFIG.write_text(Path("/root/postern.toml").read_text() + mistake)
        sh("systemctl start postern-firewall", check=False)
        box = engine.start("box")
        assert box.status("/mistake") == "000"
        assert "postern-sandboxes" in sh("nft list tables")
        engine.configure()
        box.wait_until_served()
        engine.remove_containers()


def sessions_expire_when_the_config_loses_its_networks(engine):
    box = engine.start("box")
    box.wait_until_served()
    CONFIG.write_text(Path("/root/postern.toml").read_text())
    box.wait_for_state("expired")
    engine.configure()
    box.wait_until_served()


def root_trusts_neither_the_state_folder_nor_the_port(engine):
    sh("systemctl stop postern")
    sh("cd /var/lib/postern; mv ca.crt kept; ln -s /etc/shadow ca.crt")
    said = sh("! postern env --format docker 2>&1; cd /var/lib/postern; mv kept ca.crt")
    assert "cannot read" in said, said

    sh("systemd-run --unit stranger --collect --uid nobody busybox httpd -f -p 127.0.0.1:15000")
    status = "cat /run/postern-firewall/*/docker.json"
    eventually("the refusal", lambda: "another user listens" in sh(status))
    sh("systemctl stop stranger; systemctl start postern")
    engine.start("box").wait_until_served()


ALL = [
    a_label_is_a_session_that_ends_with_its_container,
    no_name_leaves_by_any_resolver,
    labels_name_only_what_the_network_lists,
    a_restart_keeps_the_session_and_undoes_nothing,
    it_fails_closed_while_postern_or_the_helper_is_down,
    it_survives_a_restart_of_the_daemon,
    a_container_neither_reaches_nor_poses_as_its_neighbour,
    other_networks_are_left_alone,
    the_rules_come_back_with_their_guests,
    a_mistake_in_the_config_at_boot_opens_nothing,
    sessions_expire_when_the_config_loses_its_networks,
    root_trusts_neither_the_state_folder_nor_the_port,
]
