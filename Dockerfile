# Targets: gpu, the default, which also starts without a card, and cpu. See docs/deploy.md.

# Any Debian or Ubuntu whose python3 is 3.11 or later. This one's Mesa is of 2022: newer AMD and Intel cards
# need debian:trixie-slim.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS system
# tini reaps the children of a worker that was killed. The certificates are for object stores.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/*


FROM system AS tools
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends locales python3-venv \
    && localedef --no-archive --inputfile en_US --charmap UTF-8 en_US.UTF-8 \
    && python3 -m venv /opt/tools \
    && python3 -m venv --without-pip /opt/ortserve
ENV PATH=/opt/tools/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1


FROM tools AS cpu-packages
ARG PIP_INDEX_URL
COPY deploy/locks/cpu.lock /
RUN pip --python /opt/ortserve/bin/python install --no-deps --only-binary :all: --require-hashes -r /cpu.lock


FROM tools AS gpu-packages
ARG PIP_INDEX_URL
COPY deploy/locks/gpu.lock /
RUN pip --python /opt/ortserve/bin/python install --no-deps --only-binary :all: --require-hashes -r /gpu.lock


FROM tools AS program
ARG PIP_INDEX_URL
COPY deploy/locks/build.lock /
RUN pip install --no-deps --only-binary :all: --require-hashes -r /build.lock
COPY pyproject.toml README.md /source/
COPY service /source/service
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheel /source \
    && pip --python /opt/ortserve/bin/python install --no-deps --no-index /wheel/*.whl


FROM system AS runtime
# StringNormalizer does not load without this locale.
COPY --from=tools /usr/lib/locale/en_US.utf8 /usr/lib/locale/en_US.utf8
# Group 0 may write too, for platforms that assign a user id of their own.
RUN groupadd --gid 10001 ortserve \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /tmp --shell /usr/sbin/nologin ortserve \
    && install --directory --owner 10001 --group 0 --mode 775 /data \
    && install --directory /etc/ortserve
# The store is a relative path in config.yaml, and so lands in the volume. A variable would beat a mounted file.
WORKDIR /data
VOLUME /data
# The hub's cache is in /tmp, since the volume may be read-only, and an assigned user has no home.
ENV PATH=/opt/ortserve/bin:$PATH \
    HF_HOME=/tmp/huggingface \
    LANG=C.UTF-8 \
    ORT_DISABLE_TELEMETRY=1 \
    ORTSERVE_CONFIG=/etc/ortserve/config.yaml \
    ORTSERVE_HOST=0.0.0.0
USER 10001:10001
# The second is for gRPC, which ORTSERVE_GRPC_PORT=8001 turns on.
EXPOSE 8000 8001
HEALTHCHECK --interval=15s --timeout=10s --start-period=10m CMD ["python", "-I", "/opt/healthcheck.py"]
ENTRYPOINT ["tini", "-s", "--", "ortserve"]
CMD ["serve"]


# In both targets the packages come first, so that a change to ortserve leaves their large layer alone.
FROM runtime AS cpu
COPY --from=cpu-packages /opt/ortserve /opt/ortserve
COPY --from=program /opt/ortserve /opt/ortserve
COPY --chmod=644 config.yaml /etc/ortserve/config.yaml
COPY --chmod=644 deploy/healthcheck.py /opt/healthcheck.py


FROM runtime AS gpu
USER root
# WebGPU runs on Vulkan. Mesa has the drivers for AMD and Intel. NVIDIA's comes from the host, and needs EGL and Xext.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        libegl1 libvulkan1 libxext6 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
# `--gpus` alone may bring NVIDIA's libraries without the manifests that name them. Where the toolkit brings
# the host's, it mounts them over these.
RUN mkdir --parents /etc/vulkan/icd.d /usr/share/glvnd/egl_vendor.d \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0", "api_version": "1.3.0"}}' \
        > /etc/vulkan/icd.d/nvidia_icd.json \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        > /usr/share/glvnd/egl_vendor.d/10_nvidia.json
USER 10001:10001
# Asks NVIDIA's container toolkit for libcuda, for the Vulkan driver, and for NVML, which the GPU metrics come from.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
COPY --from=gpu-packages /opt/ortserve /opt/ortserve
COPY --from=program /opt/ortserve /opt/ortserve
COPY --chmod=644 config.yaml /etc/ortserve/config.yaml
COPY --chmod=644 deploy/healthcheck.py /opt/healthcheck.py
