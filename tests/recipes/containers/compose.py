"""The Compose example, with no Postern and no rules of its own on the host."""

import select
import shlex
import socket
from pathlib import Path

from common import KEY, ORIGIN, looked_up, manual, sh
from machine import BUNDLE, import_agent, import_image

SCRIPT = f"""
    curl -sS -m 20 -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/models; echo
    curl -s -m 20 -o /dev/null -w '%{{http_code}}\n' http://other.test/
    nslookup -timeout=1 secret.example >/dev/null
    host=$(ip route | sed -n 's|[.]0/.*|.1|p')
    for target in {ORIGIN} $host:8080; do curl -s -m 2 --noproxy '*' $target; done
    curl -s -m 1 --noproxy '*' --interface eth0 tftp://{ORIGIN}:6969/secret
    env | grep -c {KEY} || true
"""


def check():
    import_agent("docker", "agent")
    import_image(
        "docker",
        "postern",
        "USER 65532:65532",
        "ENV POSTERN_CONFIG=/etc/postern/postern.toml POSTERN_PRICES=off",
        'ENTRYPOINT ["postern"]',
        'CMD ["serve"]',
        program="/usr/bin/postern",
        prepare=f"cp --parents {BUNDLE} .; install -d -o 65532 -g 65532 -m 700 var/lib/postern",
    )
    # With Docker's default, which is to ask the host's resolver from the host.
    Path("/etc/docker/daemon.json").unlink(missing_ok=True)
    sh("systemctl restart docker; systemd-run busybox httpd -f -p 8080")
    commands = (
        dict(manual("docker.md", "Compose"))["sh"]
        .replace("=KEY", f"={KEY}")
        .replace("=IMAGE", "=agent")
    )
    commands = commands.replace("docker compose", "docker-compose")
    setting, commands = commands.replace("COMMAND", f"sh -c {shlex.quote(SCRIPT)}").split("\n", 1)
    commands = f"cd /usr/share/doc/postern\n{commands}"
    sh("ln -s /bin/busybox /usr/sbin/sysctl")
    sh("sysctl -w net.ipv4.conf.{all,default}.rp_filter=0")
    assert not sh(commands, check=False), "the agent was started"
    with socket.socket(type=socket.SOCK_DGRAM) as service:
        service.bind(("", 6969))
        output = sh(f"{setting} >/dev/null\n{commands}")
        assert output.splitlines() == ["the real key", "403", "0"], output
        assert not select.select([service], [], [], 0)[0], "UDP reached the host"
    assert not any(b"secret" in name for name in looked_up)
