image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullSecrets: []

replicas: 2

# Required: a Secret with the keys database-url, token-key, admin-token, ca.crt and ca.key.
fleetSecret: ""

# A Secret whose key `token` is the admin API's read-only token. If empty, the chart makes NAME-read.
# Set it if the chart is rendered with no cluster, as by Argo CD: each rendering would make a new token.
readTokenSecret: ""

# The namespaces whose labelled pods get sessions, and what those labels may name. Each must exist.
#   sandboxes:
#     profiles: [default]
#     pools: [team-a]
namespaces: {}

# What comes before postern.profile, postern.budget and postern.pool, such as "sandbox.users.io/".
labelPrefix: ""

# For how long pods are still known by their addresses once Postern cannot watch them.
apiOutageSeconds: 0

# The proxy listener's TLS, from a Secret of type kubernetes.io/tls that names the Service. It is
# required, unless proxyInClear says that sandboxes send no token, or that something else encrypts it.
proxyTlsSecret: ""
proxyInClear: false

# The admin listener's TLS, from a Secret of type kubernetes.io/tls. Without one, the listener is on
# each pod's loopback alone, unless adminInClear says that a mesh encrypts it.
adminTlsSecret: ""
adminInClear: false

# Secrets whose keys become variables, for `env:` references.
envSecrets: []

# Services, profiles and tests. A change is checked first, and reaches running pods with no restart.
policy: |
  [profile.default]

# More of the main config: top-level keys such as `deny`, then tables such as [vault] or [upstream].
config: ""

drainSeconds: 120

# A NetworkPolicy lets pods with these labels reach only Postern, in the release's namespace and in
# `namespaces`. In the latter it also covers each pod that names a profile.
sandboxLabels:
  postern/sandbox: "true"

# Who may reach the admin listener, as NetworkPolicy peers. Nobody, if empty.
adminFrom: []

serviceAccountAnnotations: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []

resources:
  requests:
    cpu: "1"
    memory: 512Mi
  limits:
    memory: 2Gi
