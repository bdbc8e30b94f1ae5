"""One Kubernetes node with its control plane, a database and the images."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

from common import eventually, image_layer, sh, start_servers

NODE, RESOLVER, SERVICES = "10.9.0.1", "192.0.2.53", "10.96.0.0/24"
HERE = Path.cwd()
CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.example/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/run/test/cni" }
"""
BRIDGE = {
    "type": "bridge",
    "bridge": "pods",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "resolvConf": str(HERE / "resolv.conf"),
}


def start(command):
    name = command.split()[0]
    with Path(f"{name}.log").open("w") as log:
        subprocess.Popen(command.split(), stdout=log, stderr=log)


def succeeds(command):
    return sh(f"{command} >/dev/null && echo yes", check=False)


def import_image(name, config, program, prepare="true"):
    image_layer(HERE / "layer.tar", program, prepare)
    digest = hashlib.sha256(Path("layer.tar").read_bytes()).hexdigest()
    image = {
        "architecture": sh("dpkg --print-architecture 2>/dev/null || echo amd64"),
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = {"Config": "image.json", "RepoTags": [name], "Layers": ["layer.tar"]}
    Path("image.json").write_text(json.dumps(image))
    Path("manifest.json").write_text(json.dumps([manifest]))
    sh("tar -c manifest.json image.json layer.tar | ctr --namespace k8s.io images import -")


def import_images(origin_ca):
    Path("roots.crt").write_text(origin_ca)
    version = sh("$POSTERN --version").split()[1]
    postern = {
        "Entrypoint": ["postern"],
        "Cmd": ["serve"],
        "Env": ["PATH=/usr/bin", "POSTERN_CONFIG=/etc/postern/postern.toml", "POSTERN_PRICES=off"],
    }
    sh("ln -s $POSTERN postern")
    roots = f"install -Dm644 {HERE}/roots.crt etc/ssl/certs/ca-certificates.crt"
    import_image(f"registry.example/postern:{version}", postern, HERE / "postern", roots)
    idle = {"Cmd": ["sh", "-c", "trap exit TERM; sleep 9999 & wait"], "Env": ["PATH=/bin:/usr/bin"]}
    for name in ("pause", "agent"):
        import_image(f"registry.example/{name}:1", idle, "/usr/bin/curl")


def start_database():
    sh(f"""
        install -d -o postgres pg
        runuser -u postgres -- initdb -D pg -U postern -A trust -N
        echo host all all all trust >>pg/pg_hba.conf
        runuser -u postgres -- pg_ctl -D pg -l pg/log -o "-k '' -h {NODE}" start""")
    Path("database-url").write_text(f"postgres://postern@{NODE}/postgres?sslmode=disable\n")


def start_control_plane():
    Path("tokens").write_text("admin-token,admin,1,system:masters\n")
    sh(f"""
        openssl genrsa -out accounts.key 2048
        new='openssl req -x509 -days 2 -nodes -newkey rsa:2048'
        $new -subj /CN=cluster -keyout api-ca.key -out api-ca.crt
        $new -subj /CN=api -CA api-ca.crt -CAkey api-ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{NODE},IP:10.96.0.1 \
            -keyout api.key -out api.crt
        kubectl config set-cluster it --server https://{NODE}:6443 \
            --certificate-authority api-ca.crt
        kubectl config set-credentials it --token admin-token
        kubectl config set-context it --cluster it --user it
        kubectl config use-context it""")
    start("etcd --data-dir etcd")
    start(f"""kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {NODE}
        --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens
        --authorization-mode RBAC --service-cluster-ip-range {SERVICES}
        --service-account-issuer https://cluster.test --service-account-key-file accounts.key
        --service-account-signing-key-file accounts.key
        --kubelet-preferred-address-types InternalIP""")


def start_all():
    sh(f"""
        hostname node
        ip link add uplink type veth peer name nowhere
        ip address add {NODE}/24 dev uplink
        for link in uplink nowhere; do ip link set $link up; done
        ip route add {SERVICES} dev uplink
        echo 1 >/proc/sys/net/ipv4/ip_forward
        mkdir cni""")
    origin_ca = start_servers(HERE / "origin", RESOLVER)
    Path("resolv.conf").write_text(f"nameserver {RESOLVER}\n")
    Path("containerd.toml").write_text(CONTAINERD)
    Path("kubelet.json").write_text(json.dumps(KUBELET))
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [BRIDGE]}
    Path("cni/pods.conflist").write_text(json.dumps(network))
    start_control_plane()
    start("containerd --config containerd.toml")
    start_database()
    eventually("containerd", lambda: succeeds("ctr version"))
    import_images(origin_ca)
    eventually("the API server", lambda: succeeds("kubectl get --raw /readyz"))
    config = f"--kubeconfig {os.environ['KUBECONFIG']}"
    start(f"kube-scheduler {config} --leader-elect=false")
    start(f"""kube-controller-manager {config} --leader-elect=false --root-ca-file api-ca.crt
        --service-account-private-key-file accounts.key""")
    start(f"kubelet {config} --config kubelet.json --node-ip {NODE}")
    start(f"""kube-proxy {config} --proxy-mode nftables --conntrack-max-per-core 0 --oom-score-adj 0
        --iptables-min-sync-period 0s""")
    eventually("the node", lambda: succeeds("kubectl wait --for condition=Ready node/node"))
