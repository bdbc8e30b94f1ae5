{{- /* Several releases may watch one namespace, so these names say whose they are. */}}
{{- $name := printf "%s.%s" (include "postern.name" .) .Release.Namespace }}
{{- range $namespace, $_ := .Values.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "postern.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "postern.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "postern.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- $profile := dict "key" (printf "%spostern.profile" ($.Values.labelPrefix | default "")) "operator" "Exists" }}
{{- $selectors := dict "profile" (dict "matchExpressions" (list $profile)) "sandbox" (dict "matchLabels" $.Values.sandboxLabels) }}
{{- range $kind, $selector := $selectors }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-{{ $kind }}
  namespace: {{ quote $namespace }}
  labels: {{- include "postern.labels" $ | nindent 4 }}
spec:
  podSelector: {{ toJson $selector }}
  {{- include "postern.onlyToProxy" $ | nindent 2 }}
{{- end }}
{{- end }}
