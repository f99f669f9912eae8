# Postgres, SeaweedFS as S3, the API and workers on one machine. See docs/deployment.md.
name: forebear

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: forebear
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it to the output of openssl rand -hex 24}

x-settings: &settings
  <<: *s3-keys
  AWS_ENDPOINT: http://s3:8333
  AWS_ALLOW_HTTP: "true"
  AWS_REGION: us-east-1
  FOREBEAR_STORAGE_URL: s3://forebear/blobs
  FOREBEAR_DATABASE_URL: postgres://forebear@postgres/forebear
  # Apart from the URL, so that it may hold any character.
  PGPASSWORD: &postgres-password ${POSTGRES_PASSWORD:?set it to the output of openssl rand -hex 24}
  FOREBEAR_METRICS_LISTEN: 0.0.0.0:9090
  # These are passed on if they are set.
  FOREBEAR_CACHE_MIB:
  FOREBEAR_MEMORY_BUDGET_MIB:
  FOREBEAR_RETENTION_DAYS:
  FOREBEAR_WEBHOOK_ALLOW:
  HF_TOKEN:

x-image: &image
  image: forebear
  # An image of this name in a registry is somebody else's.
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# The image gives each container a volume of its own, which here is only a cache.
x-forebear: &forebear
  <<: *image
  restart: unless-stopped
  stop_grace_period: 30s
  environment: *settings
  depends_on:
    postgres: { condition: service_healthy }
    bucket: { condition: service_completed_successfully }

services:
  api:
    <<: *forebear
    build: { context: .., dockerfile: docker/Dockerfile }
    command: [serve, --role=api]
    environment:
      <<: *settings
      FOREBEAR_API_KEY: ${FOREBEAR_API_KEY:?set it to the output of openssl rand -hex 24}
    ports: ["${HTTP_ADDRESS:-127.0.0.1:7878}:7878"]

  worker:
    <<: *forebear
    command: [serve, --role=worker]
    deploy:
      replicas: ${WORKERS:-1}

  gpu-worker:
    <<: *forebear
    profiles: [gpu]
    image: forebear-cuda
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: { VARIANT: cuda, CUDA_COMPUTE_CAP: "${CUDA_COMPUTE_CAP:-80}" }
    # Not "auto", which would fall back to the CPU.
    command: [serve, --role=worker, "--device=cuda:0"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  proxy:
    profiles: [tls]
    image: nginx:1.28-alpine
    restart: unless-stopped
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
      - ${TLS_FOLDER:-./tls}:/etc/nginx/tls:ro
    ports: ["${HTTPS_ADDRESS:-127.0.0.1:8443}:8443"]
    depends_on:
      # nginx looks the name up once, when it starts.
      api: { condition: service_healthy, restart: true }

  postgres:
    image: postgres:17
    restart: unless-stopped
    # Each Forebear process may open 20 connections. A failed statement would be logged with users' text in it.
    command: [postgres, -c, max_connections=300, -c, log_min_error_statement=panic]
    shm_size: 256mb
    environment:
      POSTGRES_USER: forebear
      POSTGRES_PASSWORD: *postgres-password
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that sets up a new database listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=forebear]
      interval: 5s
      start_period: 1m

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    stop_grace_period: 60s
    # The master, filer and volume server ask for no key, so they stay on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *s3-keys
    volumes: ["s3:/data"]

  # Waits for S3, and makes the bucket unless it is there.
  bucket:
    <<: *image
    depends_on: [s3]
    healthcheck: { disable: true }
    environment: *settings
    entrypoint:
      - sh
      - -c
      - |
        s3() {
          curl --fail --silent --show-error --noproxy '*' --retry 60 --retry-delay 2 --retry-connrefused \
            --aws-sigv4 "aws:amz:$$AWS_REGION:s3" --user "$$AWS_ACCESS_KEY_ID:$$AWS_SECRET_ACCESS_KEY" \
            --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$$@" "$$AWS_ENDPOINT/forebear"
        }
        s3 --head || s3 --request PUT

volumes:
  postgres:
  s3:
