"""Approves the merge of the pull request that a job was started for, and refuses any other."""

import os
from collections.abc import Callable
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from postern import ApiError, Event, Postern, WebhookError, verify_webhook


def decide(postern: Postern, event: Event) -> None:
    if event.type != "approval.opened" or event.data.request.operation != "github.mergePull":
        return  # Left for a person.
    approval = event.data
    # The orchestrator set the labels. The sandbox chose the path.
    repo, pull = approval.labels.get("repo"), approval.labels.get("pull")
    is_own = repo and pull and approval.request.path == f"/repos/{repo}/pulls/{pull}/merge"
    is_fine = is_own and "once" in approval.decisions
    try:
        decided = postern.decide_approval(approval.id, decision="once" if is_fine else "deny")
        print(f"{decided.decision}: {approval.summary}", flush=True)
    except ApiError as error:
        # Unless it is closed or gone, fail, so that Postern delivers the event again.
        if error.status not in (404, 409):
            raise


def webhook_server(port: int, handle: Callable[[Event], None]) -> ThreadingHTTPServer:
    secret = os.environ["WEBHOOK_SECRET"]

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            length = self.headers.get("content-length", "")
            if not length.isdecimal() or int(length) > 1 << 20:
                return self.send_error(413)
            try:
                event = verify_webhook(secret, self.rfile.read(int(length)), self.headers)
            except WebhookError:
                return self.send_error(401)
            handle(event)
            self.send_response_only(204)
            self.end_headers()

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    webhook_server(9001, partial(decide, Postern())).serve_forever()
