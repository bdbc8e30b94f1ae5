{{- $secrets := include "postern.secrets" . | fromYaml }}
{{- with include "postern.readTokenSecret" . }}
{{- $_ := set $secrets "read" . }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "postern.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "postern.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "postern.labels" . | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "postern.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels: {{- include "postern.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "postern.labels" . | nindent 8 }}
      annotations:
        # Some keys of the main config take effect only at a start.
        checksum/config: {{ include "postern.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "postern.name" . }}
      {{- include "postern.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "postern.labels" . | nindent 14 }}
      containers:
        - name: postern
          {{- include "postern.container" . | nindent 10 }}
          {{- with .Values.envSecrets }}
          envFrom:
            {{- range . }}
            - secretRef:
                name: {{ . | quote }}
            {{- end }}
          {{- end }}
          ports:
            - { name: proxy, containerPort: 3128 }
            - { name: admin, containerPort: 15000 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          lifecycle:
            # Connections still arrive until every node has heard that the pod is leaving.
            preStop:
              sleep: { seconds: 5 }
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - { name: config, mountPath: /etc/postern, readOnly: true }
            - { name: state, mountPath: /var/lib/postern }
            {{- include "postern.secretMounts" $secrets | trim | nindent 12 }}
      volumes:
        - name: config
          configMap:
            name: {{ include "postern.name" . }}
        - name: state
          emptyDir: {}
        {{- include "postern.secretVolumes" $secrets | trim | nindent 8 }}
