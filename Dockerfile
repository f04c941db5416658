# Tonnage for NVIDIA GPUs; docs/deployment.md shows how to run it. CUDA's libraries come with torch, and the driver with
# `docker run --gpus`, so the base is plain Python.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/tonnage
WORKDIR /source
# The large packages come first, so that a change of the source does not fetch them again.
COPY constraints.txt .
RUN /opt/tonnage/bin/pip install --no-cache-dir --constraint constraints.txt torch triton
COPY . .
ARG EXTRAS=audio,cuda,mistral,vision
RUN /opt/tonnage/bin/pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]" \
    && /opt/tonnage/bin/python -c "import tonnage.kernels.cpu._portable"

FROM python:3.12-slim
# Triton builds a launcher in C for each kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 tonnage \
    && install --directory --owner tonnage /cache
COPY --from=build /opt/tonnage /opt/tonnage
# GKE mounts the driver under /usr/local/nvidia, and tells the loader nothing.
ENV PATH=/opt/tonnage/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    XDG_CACHE_HOME=/cache
USER tonnage
WORKDIR /home/tonnage
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["tonnage"]
CMD ["--help"]
