{{- if not .Values.sandboxLabels }}
{{- fail "sandboxLabels cannot be empty: it would select every pod of the namespace" }}
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "postern.metadata" . | nindent 2 }}
spec:
  selector: {{- include "postern.labels" . | nindent 4 }}
  ports:
    - { name: proxy, port: 3128 }
    - { name: metrics, port: 9464 }
    {{- if or .Values.adminTlsSecret .Values.adminInClear }}
    - { name: admin, port: 15000 }
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "postern.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "postern.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 3128 }, { port: 9464 }]
    {{- with .Values.adminFrom }}
    - ports: [{ port: 15000 }]
      from: {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "postern.name" . }}-sandboxes
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "postern.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson .Values.sandboxLabels }}
  {{- include "postern.onlyToProxy" . | nindent 2 }}
