# This file has not been built. From the project's root:
#   docker build -f docker/rocm.Dockerfile -t finback .
# The base must have Python 3.11 and PyTorch 2.11 or later, or pip would put CUDA's in its place.
ARG BASE=rocm/pytorch:latest
FROM ${BASE}
COPY . /source
RUN pip install --no-cache-dir "/source[gpu,cluster]" \
    && python -c "import torch; assert torch.version.hip"
ENV FINBACK_HOME=/data/finback HF_HOME=/data/huggingface TRITON_CACHE_DIR=/data/triton
EXPOSE 8000
ENTRYPOINT ["finback"]
