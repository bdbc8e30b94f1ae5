apiVersion: v1
kind: ConfigMap
metadata: {{- include "postern.metadata" . | nindent 2 }}
data: {{- include "postern.files" . | nindent 2 }}
{{- if and (not .Values.readTokenSecret) (include "postern.readTokenSecret" .) }}
{{- $name := include "postern.readTokenSecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "postern.labels" . | nindent 4 }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 48 | b64enc) }}
{{- end }}
