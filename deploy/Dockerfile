# From the repository's root:
#   docker build -f deploy/Dockerfile -t playhead .
#   docker build -f deploy/Dockerfile -t playhead:cuda --target cuda .
# docs/deployment.md says how to run them, and how far they have been checked.

FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY csrc csrc
COPY src src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.12-slim-bookworm AS base
RUN groupadd --gid 10001 playhead \
    && useradd --uid 10001 --gid 10001 --create-home --home-dir /var/lib/playhead playhead
# Downloads, compiled kernels and adapter changes all go under it.
ENV HOME=/var/lib/playhead
WORKDIR /var/lib/playhead
COPY --from=build /wheels /wheels
EXPOSE 8000
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# The container's arguments are the model and any other flags.
ENTRYPOINT ["playhead", "serve", "--host=0.0.0.0", "--port=8000", "--require-api-key"]

# PyTorch's wheels bring CUDA's libraries, and NVIDIA's container toolkit brings the driver.
FROM base AS cuda
ARG EXTRAS=cuda
# Triton compiles its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir "$(echo /wheels/*.whl)[$EXTRAS]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM base AS cpu
ARG EXTRAS=
RUN pip install --no-cache-dir "$(echo /wheels/*.whl)${EXTRAS:+[$EXTRAS]}"
USER 10001:10001
