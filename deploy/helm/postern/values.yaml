image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullSecrets: []

replicas: 2

# Required: a Secret with the keys database-url, token-key, admin-token, ca.crt and ca.key.
fleetSecret: ""

# The proxy listener's TLS, from a Secret of type kubernetes.io/tls that names the Service. It is
# required, unless proxyInClear says that a mesh or the network plugin encrypts session tokens.
proxyTlsSecret: ""
proxyInClear: false

# The admin listener's TLS, from a Secret of type kubernetes.io/tls. Without one, the listener is on
# each pod's loopback alone, unless adminInClear says that a mesh encrypts it.
adminTlsSecret: ""
adminInClear: false

# Secrets whose keys become variables, for `env:` references.
envSecrets: []

# Services, profiles and tests. A change reaches running pods with no restart.
policy: |
  [profile.default]

# More of the main config: top-level keys such as `deny`, then tables such as [vault] or [upstream].
config: ""

drainSeconds: 120

# A NetworkPolicy lets pods of the release's namespace with these labels reach only Postern.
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
