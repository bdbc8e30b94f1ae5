"""Runs in the namespaces that tests/recipes/kubernetes has made."""

import json
import shlex
import sys
import time
from pathlib import Path

import node
from common import KEY, assert_short, eventually, manual, sh

JOB = 'curl -sS -m 30 -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/models'
LABELS = 'postern/sandbox: "true", postern.profile: default'
(_, VALUES), (_, COMMANDS), (_, AGENT) = manual("kubernetes.md", "Install")
UPGRADE = "helm upgrade postern deploy/helm/postern --wait --values values.yaml"


def pods(arguments, *, check=True):
    return sh(f"kubectl --namespace sandboxes {arguments}", check=check)


def postern(arguments):
    return sh(f"kubectl exec deploy/postern -- postern {arguments}", check=False)


def field(name, path):
    return pods(f"get pod {name} -o jsonpath={{.{path}}}")


def session(uid):
    return json.loads(postern(f"session show --json pod-{uid}") or "{}")


def run(name, script):
    return pods(f"exec {name} -- sh -c {shlex.quote(script)}", check=False)


def start(name, labels=LABELS, script=None, more=""):
    """The manual's pod. With a script, it runs that and finishes."""
    text = AGENT.replace("\n  name: agent", f"\n  name: {name}").replace(LABELS, labels) + more
    if script:
        command = f"      command: {json.dumps(['sh', '-c', script])}\n      envFrom:"
        text = text.replace("      envFrom:", command) + "  restartPolicy: Never\n"
    Path("pod.yaml").write_text(text)
    pods("apply --filename pod.yaml")
    phases = ("Running", "Succeeded", "Failed")
    eventually(f"the pod {name}", lambda: field(name, "status.phase") in phases)


def output(name):
    eventually(f"{name} to finish", lambda: field(name, "status.phase") != "Running")
    return pods(f"logs {name}")


def follow_the_manual():
    sh(f"""kubectl create namespace sandboxes
        kubectl create secret generic keys --from-literal ANTHROPIC_API_KEY={KEY}""")
    # Three replicas of the default size do not fit on a small node.
    Path("values.yaml").write_text(VALUES + "resources: { requests: { cpu: 100m } }\n")
    Path("agent.yaml").write_text(AGENT)
    assert_short(COMMANDS)
    sh(f"set -o pipefail\n{COMMANDS}")
    pods("wait --for condition=Ready --timeout 120s pod/agent")


def a_label_is_a_session_that_ends_with_its_pod():
    assert (found := run("agent", JOB)) == "the real key", found
    assert not any(word in run("agent", "env") for word in (KEY, "POSTERN_TOKEN"))
    assert run("agent", "curl -s -o /dev/null -w %{http_code} http://other.test") == "403"
    start("job", script=JOB)
    assert (found := output("job")) == "the real key", found
    uid = field("job", "metadata.uid")
    eventually("its end", lambda: session(uid).get("state") == "ended")


def a_reused_address_inherits_nothing():
    start("old")
    address, uid = field("old", "status.podIP"), field("old", "metadata.uid")
    assert run("old", JOB) == "the real key"
    pods("delete pod old")
    network, last = address.rsplit(".", 1)
    Path("/var/lib/cni/networks/pods/last_reserved_ip.0").write_text(f"{network}.{int(last) - 1}")
    start("heir", "team: a")
    assert field("heir", "status.podIP") == address
    assert "no_session" in (found := run("heir", "curl -si http://api.anthropic.com/")), found
    assert session(uid)["state"] == "ended"


def a_warm_pod_gets_its_session_when_it_is_claimed():
    start("warm", 'postern/sandbox: "true"')
    pods("label pod warm postern.profile=default postern.budget=2 agents.x-k8s.io/claim-uid=c-1")
    assert (found := run("warm", JOB)) == "the real key", found
    own = session(field("warm", "metadata.uid"))
    assert (own["budget_usd"], own["labels"]["claim"]) == ("2.00", "c-1"), own


def the_account_can_only_list_and_watch_its_pods():
    def can(what):
        account = "system:serviceaccount:default:postern"
        return sh(f"kubectl auth can-i {what} --as {account}", check=False) == "yes"

    assert can("watch pods -n sandboxes")
    others = ["patch pods", "create pods/exec", "get pods/log", "list secrets"]
    assert not any(can(f"{what} -n sandboxes") for what in others)
    assert not can("list pods -n default")


def replicas():
    return sh("kubectl get pods -o name -l app.kubernetes.io/name=postern").split()


def every_replica_takes_the_read_only_token():
    token = sh("kubectl get secret postern-read -o jsonpath={.data.token} | base64 -d")
    assert len(replicas()) == 2
    for replica in replicas():
        command = f"kubectl exec {replica} -- /bin/env POSTERN_ADMIN_TOKEN={token} postern session"
        assert "pod-" in sh(f"{command} list")
        assert not node.succeeds(f"{command} create")


def a_broken_policy_fails_the_upgrade_and_reaches_no_server():
    before = sh("kubectl get configmap postern -o json")
    said = sh(f"! {UPGRADE} --set-string 'policy=profile.default.alow = []' 2>&1")
    assert "alow" in said, said
    assert sh("kubectl get configmap postern -o json") == before


def a_rolling_upgrade_under_load_fails_nothing():
    old = set(replicas())
    job = f'{JOB} -w ",%{{time_total}}\\n" 2>&1'
    start("load", script=f"until [ -e /stop ]; do {job}; sleep 0.05; done")
    sh(f"{UPGRADE} --set drainSeconds=60")
    eventually("the old replicas to go", lambda: not old & set(replicas()))
    time.sleep(1)
    run("load", "touch /stop")
    lines = output("load").splitlines()
    failed = [line for line in lines if not line.startswith("the real key,")]
    assert len(lines) > 50 and not failed, failed
    return [float(line.split(",")[1]) for line in lines]


def first_requests():
    """For each new pod, the seconds of its first request and of its second."""
    job = f'{JOB} -w ",%{{time_total}}\\n"'
    twice = f"{job}; {job}"
    init = "  initContainers: [{ name: i, image: registry.example/agent:1, command: ['true'] }]\n"

    def cold(name, more=""):
        start(name, script=twice, more=more)
        return output(name)

    def claimed(name):
        start(name, 'postern/sandbox: "true"')
        pods(f"label pod {name} postern.profile=default")
        return run(name, twice)

    kinds = {
        "a warm pod, once claimed": claimed,
        "a new pod with an init container": lambda name: cold(name, init),
        "a new pod with none": cold,
    }
    times = {}
    for number, (kind, make) in enumerate(kinds.items()):
        starts = [[it.split(",") for it in make(f"p{number}-{n}").splitlines()] for n in range(9)]
        assert {body for lines in starts for body, _ in lines} == {"the real key"}, starts
        times[kind] = [[float(seconds) for _, seconds in lines] for lines in starts]
    return times


def main():
    node.start_all()
    follow_the_manual()
    if sys.argv[1:] == ["time"]:
        times = {"first": first_requests(), "upgrade": a_rolling_upgrade_under_load_fails_nothing()}
        print(json.dumps(times))
        return
    for check in (
        a_label_is_a_session_that_ends_with_its_pod,
        a_reused_address_inherits_nothing,
        a_warm_pod_gets_its_session_when_it_is_claimed,
        the_account_can_only_list_and_watch_its_pods,
        every_replica_takes_the_read_only_token,
        a_broken_policy_fails_the_upgrade_and_reaches_no_server,
        a_rolling_upgrade_under_load_fails_nothing,
    ):
        check()
        print(f"ok: {check.__name__}")


try:
    main()
except AssertionError:
    log = """exec 2>&1; tail -n 8 *.log | cut -c -300
        kubectl get pods -A; kubectl get events -A | tail
        kubectl logs --tail 20 -l app.kubernetes.io/name=postern"""
    print(sh(log, check=False), file=sys.stderr)
    raise
