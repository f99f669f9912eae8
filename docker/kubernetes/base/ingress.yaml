apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: forebear
  # What docker/nginx.conf sets, and explains. docs/deployment.md says what another controller needs.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-http-version: "1.1"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3660"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3660"
    nginx.ingress.kubernetes.io/enable-access-log: "false"
spec:
  tls:
    - hosts: [forebear.example.org]
      secretName: forebear-tls
  rules:
    - host: forebear.example.org
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: forebear
                port: { name: http }
