# pod.yaml has the rest of the pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: forebear-worker
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: forebear
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: forebear
          args: [serve, --role=worker]
          # Resident models take up to half of the memory limit.
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { memory: 16Gi }
