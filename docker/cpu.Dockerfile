# This file has not been built. From the project's root:
#   docker build -f docker/cpu.Dockerfile -t finback .
FROM python:3.12 AS build
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl
ENV FINBACK_HOME=/data/finback HF_HOME=/data/huggingface
EXPOSE 8000
ENTRYPOINT ["finback"]
