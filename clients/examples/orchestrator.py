"""Runs a tenant's job with one extra domain, one repository and a monthly budget."""

import argparse
import os
import subprocess
import sys
import tempfile
import threading

from postern import Event, Postern

from receiver import webhook_server

parser = argparse.ArgumentParser(description=__doc__)
for flag in ["--tenant", "--budget", "--domain", "--repo", "--pull"]:
    parser.add_argument(flag, required=True)
parser.add_argument("command", nargs="+", help="starts the sandbox, and waits for it")
job = parser.parse_args()


def warn(event: Event) -> None:
    if event.type == "budget.threshold" and (event.data.scope, event.data.percent) == ("pool", 80):
        print(f"{event.pool} has spent 80% of ${event.data.budget_usd}", flush=True)


threading.Thread(target=webhook_server(9002, warn).serve_forever, daemon=True).start()

with Postern() as postern, tempfile.NamedTemporaryFile("w") as ca:
    postern.put_pool(job.tenant, budget_usd=job.budget, period="month")
    with postern.session(
        profile="tenant",
        pool=job.tenant,
        allow=[job.domain],
        repos=[job.repo],
        labels={"repo": job.repo, "pull": job.pull},
        ca_bundle=ca.name,
    ) as session:
        print(session.ca_pem, file=ca, flush=True)
        # Not this process's own variables, which hold its token.
        done = subprocess.run(job.command, env={"PATH": os.environ["PATH"]} | session.env)
    print(f"the job cost ${postern.get_session(session.id).usage.cost_usd}")
sys.exit(done.returncode)
