{{- define "postern.name" -}}
{{ ternary .Release.Name (printf "%s-postern" .Release.Name) (contains "postern" .Release.Name) | trunc 57 | trimSuffix "-" }}
{{- end }}

{{- define "postern.labels" -}}
app.kubernetes.io/name: postern
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "postern.metadata" -}}
name: {{ include "postern.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "postern.labels" . | nindent 2 }}
{{- end }}

{{- define "postern.config" -}}
state_dir = "/var/lib/postern/state"
include = ["policy.toml"]
admin_token = "file:/run/postern/fleet/admin-token"
{{- if include "postern.readTokenSecret" . }}
admin_read_token = "file:/run/postern/read/token"
{{- end }}
drain_timeout = "{{ int .Values.drainSeconds }}s"
{{ .Values.config }}

[listen]
transparent = "off"
dns = "off"
proxy = "0.0.0.0:3128"
metrics = "0.0.0.0:9464"
public_url = "http{{ if .Values.proxyTlsSecret }}s{{ end }}://{{ include "postern.name" . }}.{{ .Release.Namespace }}.svc:3128"
{{- if .Values.proxyTlsSecret }}
proxy_tls = { cert = "file:/run/postern/proxy/tls.crt", key = "file:/run/postern/proxy/tls.key" }
{{- else if not .Values.proxyInClear }}
{{- fail "session tokens would cross the network in the clear: set proxyTlsSecret, or proxyInClear if something else encrypts them" }}
{{- end }}
{{- if .Values.adminTlsSecret }}
admin = "0.0.0.0:15000"
admin_tls = { cert = "file:/run/postern/admin/tls.crt", key = "file:/run/postern/admin/tls.key" }
{{- else if .Values.adminInClear }}
admin = "0.0.0.0:15000"
admin_in_clear = true
{{- end }}

[ca]
cert = "file:/run/postern/fleet/ca.crt"
key = "file:/run/postern/fleet/ca.key"

[fleet]
store = "file:/run/postern/fleet/database-url"
token_key = "file:/run/postern/fleet/token-key"
network = "{{ .Release.Namespace }}.{{ .Release.Name }}"
{{- if .Values.namespaces }}

[kubernetes]
{{- with .Values.labelPrefix }}
label_prefix = {{ toJson . }}
{{- end }}
{{- with .Values.apiOutageSeconds }}
outage_grace = "{{ int . }}s"
{{- end }}
{{- range $name, $rules := .Values.namespaces }}

[kubernetes.namespace.{{ toJson $name }}]
{{- range $key, $names := $rules }}
{{ toJson $key }} = {{ toJson $names }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "postern.files" -}}
postern.toml: {{ include "postern.config" . | toJson }}
policy.toml: {{ .Values.policy | toJson }}
{{- end }}

{{- /* Empty if `config` names a token of its own. */}}
{{- define "postern.readTokenSecret" -}}
{{- if not (regexMatch "(?m)^\\s*admin_read_token\\s*=" .Values.config) }}
{{- .Values.readTokenSecret | default (printf "%s-read" (include "postern.name" .)) }}
{{- end }}
{{- end }}

{{- /* What the servers' pods and the check's pod have in common. */}}
{{- define "postern.pod" -}}
# A service named postern would give variables that look like Postern's own.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{- define "postern.container" -}}
image: "{{ required "set image.repository" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{- /* The user's Secrets, by the folder of /run/postern in which each is mounted. */}}
{{- define "postern.secrets" -}}
fleet: {{ required "set fleetSecret" .Values.fleetSecret | quote }}
{{- with .Values.proxyTlsSecret }}
proxy: {{ quote . }}
{{- end }}
{{- with .Values.adminTlsSecret }}
admin: {{ quote . }}
{{- end }}
{{- end }}

{{- define "postern.secretMounts" -}}
{{- range $name, $_ := . }}
- { name: {{ $name }}, mountPath: /run/postern/{{ $name }}, readOnly: true }
{{- end }}
{{- end }}

{{- define "postern.secretVolumes" -}}
{{- range $name, $secret := . }}
- name: {{ $name }}
  secret:
    secretName: {{ quote $secret }}
    defaultMode: 0440
{{- end }}
{{- end }}

{{- /* The cluster's DNS is left out on purpose: it would carry data to any name server. */}}
{{- define "postern.onlyToProxy" -}}
policyTypes: [Egress]
egress:
  - ports: [{ port: 3128 }]
    to:
      - namespaceSelector:
          matchLabels:
            kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
        podSelector:
          matchLabels: {{- include "postern.labels" . | nindent 12 }}
{{- end }}
