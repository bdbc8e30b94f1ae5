{{- /* Runs before Helm changes anything, so a broken config or a failed [[test]] reaches no server. */}}
{{- $secrets := include "postern.secrets" . | fromYaml }}
{{- $name := printf "%s-check" (include "postern.name" .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data: {{- include "postern.files" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        # A mesh's sidecar would keep the job from finishing.
        sidecar.istio.io/inject: "false"
      annotations:
        linkerd.io/inject: disabled
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- include "postern.pod" . | nindent 6 }}
      containers:
        - name: check
          {{- include "postern.container" . | nindent 10 }}
          args: [check]
          resources:
            requests: { cpu: 10m, memory: 64Mi }
            limits: {{ .Values.resources | default dict | dig "limits" dict | toJson }}
          volumeMounts:
            - { name: config, mountPath: /etc/postern, readOnly: true }
            {{- include "postern.secretMounts" $secrets | trim | nindent 12 }}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
        {{- include "postern.secretVolumes" $secrets | trim | nindent 8 }}
