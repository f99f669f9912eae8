apiVersion: apps/v1
kind: Deployment
metadata:
  name: forebear-worker
spec:
  replicas: 1
  # There may be no spare GPU for a new pod until an old one has gone.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: forebear
          image: forebear-cuda
          # Not "auto", which would fall back to the CPU.
          args: [serve, --role=worker, "--device=cuda:0"]
          resources:
            requests: { memory: 32Gi }
            limits: { memory: 32Gi, nvidia.com/gpu: 1 }
