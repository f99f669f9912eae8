# What the API's and the workers' pods share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      # Stopping takes up to 20 s, after the API's pause of 5 s.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # They would be variables named FOREBEAR_*, like the settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: forebear
          image: forebear
          envFrom:
            - secretRef: { name: forebear }
          env:
            - { name: FOREBEAR_METRICS_LISTEN, value: "0.0.0.0:9090" }
            - { name: FOREBEAR_CACHE_MIB, value: "51200" }
          ports:
            - { name: metrics, containerPort: 9090 }
          # Nothing is answered until the migrations are done.
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            failureThreshold: 300
          # Not /readyz: a process outlasts a restart of the database.
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { ephemeral-storage: 81Gi }
          volumeMounts:
            - { name: cache, mountPath: /var/lib/forebear }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # FOREBEAR_CACHE_MIB, and 30 GiB for files in use, which are never evicted, and zips being unpacked.
        - name: cache
          emptyDir: { sizeLimit: 80Gi }
        - name: tmp
          emptyDir: { sizeLimit: 1Gi }
