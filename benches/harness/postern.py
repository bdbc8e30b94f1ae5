"""Postern under measurement, and the checks that all of it is switched on."""

import http.client
import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

from . import standin
from .lab import KEY, SANDBOX, Lab
from .process import expect
from .proxy import Proxy, fetch

Json = dict[str, Any]
JSON = {"content-type": "application/json"}
ADMIN_CLIENTS = 64


class Postern(Proxy):
    """Starts with `rules` host rules, and one session for the sandbox's own address."""

    def __init__(
        self,
        lab: Lab,
        binary: Path,
        rules: int = 10,
        runner: Sequence[str] = (),
        more_config: str = "",
        template: str = "postern.toml",
    ) -> None:
        folder = lab.folder("postern")
        (folder / "extra").mkdir()
        self.binary = binary
        self.config = lab.render(template, folder, rules=host_rules(rules))
        self.config.write_text(self.config.read_text() + more_config)
        super().__init__(lab, [*runner, binary, "serve", "--config", self.config], folder)
        state = folder / "state"
        self.wait_until("its listeners", (state / "listeners.json").exists)
        listeners = json.loads((state / "listeners.json").read_text())
        self.ports = {name: int(at.rpartition(":")[2]) for name, at in listeners.items()}
        self.port, self.trust = self.ports["transparent"], state / "ca.crt"
        token = (state / "admin.token").read_text().strip()
        self._admin_headers = {"authorization": f"Bearer {token}", **JSON}
        self._audit_offset = self._allowed = 0
        self._sources: set[str] = set()
        self.session = self.admin("POST", "/v1/sessions", {"profile": "bench", "source": SANDBOX})

    def take_traffic(self) -> None:
        self.check_alive()
        self.lab.redirect(self.port, self.ports["dns"])

    def verify(self) -> None:
        super().verify()
        small = standin.prompt(1024)
        with self.recording(2), closing(self.connect()) as connection:
            status, echo = fetch(connection, "/echo")
            expect("the echoed key's mask", (status, len(echo)), (200, len(f"Bearer {KEY}")))
            expect("the key is scrubbed", KEY.encode() in echo, False)
            answer = fetch(connection, "/v1/messages", JSON, small)
            expect("a model call", answer, (200, standin.ANSWER))
            expect("an operation not granted", fetch(connection, "/other")[0], 403)
        price = Decimal(3 * standin.INPUT_TOKENS + 15 * standin.OUTPUT_TOKENS) / 1_000_000
        expect("its cost", Decimal(self.usage()["cost_usd"]), price)

        path = f"/v1/sessions/{self.session['id']}"
        self.admin("PATCH", path, {"budget_usd": str(price)})
        with closing(self.connect()) as connection:
            expect("a call past the budget", fetch(connection, "/v1/messages", JSON, small)[0], 402)
        self.admin("PATCH", path, {"budget_usd": 1_000_000})
        self.check_metrics()

    @contextmanager
    def recording(self, records: int) -> Iterator[None]:
        """Ends once the audit lines are written, so that their cost falls within the turn."""
        wanted = self._count_allowed() + records
        yield
        self.wait_until(f"{records} audit lines", lambda: self._count_allowed() >= wanted)
        expect("audit lines", self._allowed, wanted)

    def _count_allowed(self) -> int:
        with (self.folder / "access.log").open("rb") as audit:
            audit.seek(self._audit_offset)
            lines = audit.read().rpartition(b"\n")[0]
        self._audit_offset += len(lines)
        self._allowed += lines.count(b'"decision":"allow"')
        return self._allowed

    @contextmanager
    def metering(self) -> Iterator[None]:
        def difference() -> int:
            metered = self.metric("postern_session_tokens_total", 'kind="output"')
            return metered - standin.streams().events

        before = difference()
        yield
        self.wait_until("one output token for each event", lambda: difference() == before)

    def check_metrics(self) -> None:
        counted = self.metric("postern_session_requests_total", 'decision="allow"')
        expect("allowed requests in the metrics and the audit log", counted, self._count_allowed())

    def metric(self, name: str, label: str = "") -> int:
        series = re.findall(rf"^{name}\b.*{label}.* (\S+)$", self.scrape(), re.MULTILINE)
        return round(sum(map(float, series)))

    def scrape(self) -> str:
        with closing(self._local("metrics")) as connection:
            status, text = fetch(connection, "/metrics")
        expect("a scrape", status, 200)
        return text.decode()

    def usage(self) -> Json:
        usage: Json = self.admin("GET", f"/v1/sessions/{self.session['id']}")["usage"]
        return usage

    def admit(self, sources: list[str], profile: str = "bench") -> None:
        """Makes a session for each of these addresses that has none from an earlier call."""
        new = [source for source in sources if source not in self._sources]
        self._sources.update(new)
        self.create_sessions([{"profile": profile, "source": source} for source in new])

    def create_sessions(self, bodies: list[Json]) -> None:
        def create(first: int) -> None:
            with closing(self._local("admin")) as connection:
                for body in bodies[first::ADMIN_CLIENTS]:
                    self._call(connection, "POST", "/v1/sessions", body)

        with ThreadPoolExecutor(ADMIN_CLIENTS) as pool:
            list(pool.map(create, range(min(ADMIN_CLIENTS, len(bodies)))))

    def admin(self, method: str, path: str, body: Json | None = None) -> Json:
        with closing(self._local("admin")) as connection:
            return self._call(connection, method, path, body)

    def _call(
        self, connection: http.client.HTTPConnection, method: str, path: str, body: Json | None
    ) -> Json:
        sent = None if body is None else json.dumps(body).encode()
        connection.request(method, path, sent, self._admin_headers)
        answer = connection.getresponse()
        text = answer.read()
        expect(f"{method} {path} succeeds ({text!r:.300})", answer.status < 300, True)
        parsed: Json = json.loads(text or b"{}")
        return parsed

    def _local(self, listener: str) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.ports[listener], timeout=120)


def host_rules(count: int) -> str:
    """Mostly exact names, as long lists are, with some wildcards and path rules among them."""
    forms = ["*.w{}.example", "GET p{}.example/pub/**", *["h{}.example"] * 8]
    return ",\n".join(f'"{forms[index % 10].format(index)}"' for index in range(count))
