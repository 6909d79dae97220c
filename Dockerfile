# The default target serves on the CPU, and `--target gpu` on CUDA.
# Any Debian or Ubuntu image whose python3 is 3.14, with its headers and its venv module, will do.
ARG BASE_IMAGE=python:3.14-slim

FROM ${BASE_IMAGE} AS build-cpu
# cityhash has no wheel for this Python. Only the venv goes into the final image.
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python3 -m venv /opt/dinserve
COPY pyproject.toml constraints.txt README.md /src/
COPY service /src/service
COPY model_export /src/model_export
RUN /opt/dinserve/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM build-cpu AS build-gpu
RUN /opt/dinserve/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[gpu]'

FROM ${BASE_IMAGE} AS runtime
RUN useradd --uid 10001 --create-home dinserve
COPY service/dinserve/cli/demo_bundle /demo
ENV PATH=/opt/dinserve/bin:$PATH DINSERVE_HOST=0.0.0.0 DINSERVE_BUNDLE=/demo
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=3s --start-period=300s \
    CMD ["python", "-c", "import os, ssl, http.client as h; e = os.environ.get; a = '127.0.0.1', int(e('DINSERVE_PORT') or 8000); c = h.HTTPSConnection(*a, context=ssl._create_unverified_context()) if e('DINSERVE_TLS_CERT') else h.HTTPConnection(*a); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["dinserve"]
CMD ["serve"]

FROM runtime AS gpu
# Triton builds its launcher when it first runs, with a C compiler and Python's headers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=build-gpu /opt/dinserve /opt/dinserve
# GKE mounts the driver there, and tells the loader nothing.
ENV DINSERVE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001

FROM runtime AS cpu
COPY --from=build-cpu /opt/dinserve /opt/dinserve
USER 10001
