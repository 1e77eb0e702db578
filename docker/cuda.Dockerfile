# This file has not been built. From the project's root:
#   docker build -f docker/cuda.Dockerfile -t finback .
# PyTorch's wheels bring CUDA, NCCL and Triton. The image keeps its compiler, since Triton needs one.
FROM python:3.12
# Without these, NCCL would cross machines over TCP and not InfiniBand or RoCE.
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "torch>=2.11"
COPY . /source
RUN pip install --no-cache-dir "/source[gpu,cluster]"
ENV FINBACK_HOME=/data/finback HF_HOME=/data/huggingface TRITON_CACHE_DIR=/data/triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["finback"]
