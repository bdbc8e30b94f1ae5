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
      # A service named postern would give variables that look like Postern's own.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "postern.labels" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: postern
          image: "{{ required "set image.repository" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /etc/postern, readOnly: true }
            - { name: fleet, mountPath: /run/postern/fleet, readOnly: true }
            - { name: state, mountPath: /var/lib/postern }
            {{- if .Values.proxyTlsSecret }}
            - { name: proxy, mountPath: /run/postern/proxy, readOnly: true }
            {{- end }}
            {{- if .Values.adminTlsSecret }}
            - { name: admin, mountPath: /run/postern/admin, readOnly: true }
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "postern.name" . }}
        - name: fleet
          secret:
            secretName: {{ required "set fleetSecret" .Values.fleetSecret | quote }}
            defaultMode: 0440
        - name: state
          emptyDir: {}
        {{- with .Values.proxyTlsSecret }}
        - name: proxy
          secret:
            secretName: {{ . | quote }}
            defaultMode: 0440
        {{- end }}
        {{- with .Values.adminTlsSecret }}
        - name: admin
          secret:
            secretName: {{ . | quote }}
            defaultMode: 0440
        {{- end }}
