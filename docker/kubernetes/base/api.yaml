# pod.yaml has the rest of the pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: forebear-api
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: forebear
      app.kubernetes.io/component: api
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: forebear
          args: [serve, --role=api]
          env:
            # Named, so that a pod does not start without it and make a key of its own.
            - name: FOREBEAR_API_KEY
              valueFrom:
                secretKeyRef: { name: forebear, key: FOREBEAR_API_KEY }
          ports:
            - { name: http, containerPort: 7878 }
          # Time for the ingress to stop sending requests here.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { memory: 6Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: forebear
spec:
  selector:
    app.kubernetes.io/name: forebear
    app.kubernetes.io/component: api
  ports:
    - { name: http, port: 80, targetPort: http }
