# The API and CPU workers. They need the Secrets `forebear` and `forebear-tls`: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - api.yaml
  - worker.yaml
  - ingress.yaml
patches:
  - path: pod.yaml
    target: { kind: Deployment }
