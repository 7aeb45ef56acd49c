FROM python:3.15-slim

# PyPI's torch for Linux is a CUDA build of several GB. Give the address of PyTorch's CPU wheel index,
# from the "Start Locally" page of its site, as TORCH_INDEX.
ARG TORCH_INDEX
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1 PIPELINE_HOME=/data/home

WORKDIR /app
COPY constraints.txt ./
# That index lacks the pinned versions of torch's own dependencies, which the second install brings.
RUN pip install --no-deps --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY pyproject.toml README.md prefect.yaml ./
COPY flows flows
COPY tasks tasks
COPY src src
RUN pip install --constraint constraints.txt ".[postgres]" \
    && rm -rf build ./*.egg-info src tasks \
    && useradd --create-home --uid 1000 pipeline \
    && install --directory --owner pipeline /data

USER 1000
VOLUME /data
CMD ["python", "flows/abalone.py"]
