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
{{- end }}
