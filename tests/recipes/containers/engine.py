"""Docker or Podman, set up by the manual's commands."""

import json
import shlex
from pathlib import Path

from common import assert_short, eventually, manual, sh
from machine import CONFIG, JOB, import_agent

LABEL = "--label postern.profile=default"


class Engine:
    def __init__(self, name):
        self.name, self.manual = name, dict(manual("docker.md", name.title()))
        self.subnet = self.flags = ""
        import_agent(name, "agent")

    def configure(self, more=""):
        packaged = Path("/root/postern.toml").read_text()
        CONFIG.write_text(packaged + self.manual["toml"] + self.subnet + more)

    def follow_the_manual(self):
        assert_short(self.manual["sh"])
        for command in self.manual["sh"].replace("IMAGE", "agent").splitlines():
            if "sudoedit" in command:
                self.configure()
                if "daemon.json" in command:
                    Path("/etc/docker/daemon.json").write_text(self.manual["json"])
            else:
                output = sh(command)
        assert output == "the real key", output
        self.flags = sh("postern env --format docker").replace(LABEL, "")

    def choose_subnet(self):
        """Only then can a container be given an address."""
        self.subnet = 'subnet = "10.77.0.0/24"\n'
        sh("systemctl stop postern-firewall")
        self.remove_containers()
        self("network rm sandboxes")
        self.configure()
        sh("systemctl start postern-firewall")
        eventually("the network", lambda: "10.77" in self("network inspect sandboxes", check=False))

    def __call__(self, arguments, *, check=True):
        return sh(f"{self.name} {arguments}", check=check)

    def start(self, name, flags=LABEL, image="agent", network="sandboxes"):
        flags = f"--name {name} --network {network} {flags} --stop-signal KILL"
        self(f"run -d {flags} {self.flags} {image} sleep 9999")
        return Container(self, name)

    def remove_containers(self):
        if ids := self("ps -aq").split():
            self(f"rm -f {' '.join(ids)}")

    def reset(self):
        """Leaves the machine as the package's install did."""
        self.remove_containers()
        sh("postern token revoke docker; systemctl stop postern postern-firewall")
        self("network rm sandboxes")
        sh("postern firewall --interface sandboxes --remove --apply")


class Container:
    def __init__(self, engine, name):
        self.engine, self.name = engine, name
        self.id = self.inspect("Id")[:12]

    def inspect(self, field):
        return self.engine(f"inspect -f '{{{{.{field}}}}}' {self.name}")

    def address(self, field="IPAddress", network="sandboxes"):
        return self.inspect(f"NetworkSettings.Networks.{network}.{field}")

    def run(self, script):
        return self.engine(f"exec {self.name} sh -c {shlex.quote(script)}", check=False)

    def session(self):
        return json.loads(sh(f"postern session show --json docker-{self.id}", check=False) or "{}")

    def wait_for_state(self, state):
        eventually(f"{self.name} to be {state}", lambda: self.session().get("state") == state)

    def wait_until_served(self):
        job = JOB.replace("-m 20", "-m 3")
        eventually(f"{self.name} to be served", lambda: self.run(job) == "the real key")

    def status(self, path="/"):
        """That of a request which needs no DNS. It is 000 if nothing responds."""
        curl = "curl -s -m 1.5 -o /dev/null -w %{http_code} --resolve web.test:80:11.0.0.1"
        return self.run(f"{curl} http://web.test{path}")


def wait_for_doctor(words):
    eventually(f"doctor to say {words!r}", lambda: words in sh("postern doctor", check=False))
