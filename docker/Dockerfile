# From the repository's root:
#   docker build -f docker/Dockerfile -t forebear .
#   docker build -f docker/Dockerfile -t forebear-cuda --build-arg VARIANT=cuda --build-arg CUDA_COMPUTE_CAP=90 .

ARG VARIANT=cpu
ARG CUDA_VERSION=13.0.2

FROM rust:1.95-bookworm AS toolchain-cpu

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS toolchain-cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=toolchain-cpu /usr/local/rustup /usr/local/rustup
COPY --from=toolchain-cpu /usr/local/cargo /usr/local/cargo
# There is no GPU to ask during a build. 80 is an A100, 89 an L40S, 90 an H100.
ARG CUDA_COMPUTE_CAP=80
ENV RUSTUP_HOME=/usr/local/rustup \
    CARGO_HOME=/usr/local/cargo \
    PATH=/usr/local/cargo/bin:${PATH} \
    CUDA_HOME=/usr/local/cuda \
    CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP} \
    FEATURES=cuda

FROM toolchain-${VARIANT} AS build
ARG VARIANT
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,id=forebear-${VARIANT},sharing=locked \
    cargo build --locked --release --features "${FEATURES:-}" \
    && install --strip target/release/forebear /usr/local/bin/forebear

FROM debian:bookworm-slim AS base-cpu

# It has cuBLAS, cuRAND, NVRTC and the runtime. The NVIDIA Container Toolkit adds the host's libcuda.
FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS base-cuda

FROM base-${VARIANT}
# curl is for the health check, and tini reaps what a crashed private Postgres leaves.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 forebear \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /var/lib/forebear forebear \
    && install --directory --owner 10001 --group 10001 /var/lib/forebear
COPY --from=build /usr/local/bin/forebear /usr/local/bin/forebear

# The private Postgres and the Hub's cache go under HOME, so one volume holds all that is written.
ENV HOME=/var/lib/forebear \
    FOREBEAR_DATA_DIR=/var/lib/forebear/data \
    FOREBEAR_LISTEN=0.0.0.0:7878 \
    FOREBEAR_METRICS_LISTEN=127.0.0.1:9090
USER 10001:10001
WORKDIR /var/lib/forebear
VOLUME /var/lib/forebear
EXPOSE 7878
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:9090/readyz"]
ENTRYPOINT ["tini", "--", "forebear"]
CMD ["serve"]
