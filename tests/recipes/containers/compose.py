"""The Compose example, with no Postern and no rules of its own on the host."""

import shlex
from pathlib import Path

from common import KEY, ORIGIN, looked_up, manual, sh
from machine import BUNDLE, import_agent, import_image

SCRIPT = f"""
    curl -sS -m 20 -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/models; echo
    curl -s -m 20 -o /dev/null -w '%{{http_code}}\n' http://other.test/
    nslookup -timeout=1 secret.example >/dev/null
    host=$(ip route | sed -n 's|[.]0/.*|.1|p')
    for target in {ORIGIN} $host:8080; do curl -s -m 2 --noproxy '*' $target; done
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
    commands = dict(manual("docker.md", "Compose"))["sh"].replace("=KEY", f"={KEY}").replace("=IMAGE", "=agent")
    commands = commands.replace("docker compose", "docker-compose")
    output = sh("cd /src\n" + commands.replace("COMMAND", f"sh -c {shlex.quote(SCRIPT)}"))
    assert output.splitlines() == ["the real key", "403", "0"], output
    assert not any(b"secret" in name for name in looked_up)
