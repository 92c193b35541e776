# From the repository's root, with a target of cpu, cuda, vllm or sglang:
#
#   docker build --file deploy/Dockerfile --target cpu --tag kvtransfer:cpu .

ARG PYTHON_IMAGE=python:3.11-slim-bookworm
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1


# The wheel, and its requirements apart, so that a change to the code installs none of them again.
FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /src
COPY . .
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /dist .
RUN python -c 'import tomllib; \
    project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
    open("/dist/core.txt", "w").write("\n".join(project["dependencies"])); \
    [open(f"/dist/{extra}.txt", "w").write("\n".join(needs)) \
    for extra, needs in project["optional-dependencies"].items()]' \
    && cp constraints.txt /dist


FROM ${PYTHON_IMAGE} AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl \
    && rm -r /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home kvtransfer
# A new volume takes the owner of the folder that it covers.
RUN install --directory --owner 10001 --group 10001 /cache /store /run/kvtransfer
# Models and compiled kernels go under /cache, since the root may be read-only and /tmp noexec.
# Compilers that are not named here keep their caches under HOME.
ENV PATH=/venv/bin:$PATH \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HUB_DISABLE_PROGRESS_BARS=1 \
    HF_HUB_DISABLE_TELEMETRY=1
COPY --from=wheel /dist/*.txt /dist/
RUN python -m venv /venv
ENTRYPOINT ["kvtransfer"]


FROM base AS cuda
# Triton compiles its launchers with gcc. The CUDA libraries come with torch, and UCX with NIXL.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc libc6-dev ibverbs-providers ibverbs-utils libibverbs1 libnuma1 librdmacm1 \
    && rm -r /var/lib/apt/lists/*
RUN pip install --no-cache-dir --constraint /dist/constraints.txt \
    --requirement /dist/core.txt --requirement /dist/otel.txt --requirement /dist/valkey.txt \
    --requirement /dist/mooncake.txt --requirement /dist/ucx.txt
# NIXL bundles a libibverbs that cannot load the system's providers, and that crashes at exit
# beside the system's own. So the system's libraries take the names of the bundled ones.
RUN set -e; mkdir /venv/verbs; \
    for name in libibverbs libmlx5; do \
        bundled=$(ls /venv/lib/python*/site-packages/nixl_cu13.libs/$name-*); \
        system=$(ls /usr/lib/*-linux-gnu/$name.so.1); \
        ln -s "$system" "/venv/verbs/${bundled##*/}"; \
    done
# The second folder is where some clouds mount the driver.
ENV LD_LIBRARY_PATH=/venv/verbs:/usr/local/nvidia/lib64
COPY --from=wheel /dist/*.whl /dist/
RUN pip install --no-cache-dir --no-deps /dist/*.whl
USER 10001:10001


# vLLM's own image with the connector. Its packages keep their versions wherever ours allow.
FROM ${VLLM_IMAGE} AS vllm
# That image supports any user in group 0. This one can read the token that the others write.
RUN useradd --uid 10001 --gid 0 --home-dir /cache --no-create-home kvtransfer
RUN install --directory --owner 10001 /cache /run/kvtransfer
COPY --from=wheel /dist/ /dist/
RUN uv pip install --system --no-cache /dist/*.whl --requirement /dist/ucx.txt
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HUB_DISABLE_TELEMETRY=1 \
    VLLM_NO_USAGE_STATS=1
WORKDIR /cache
USER 10001:0
ENTRYPOINT ["vllm", "serve"]


# SGLang's own image with the transfer backend. SGLang puts its compilers' caches under HOME itself.
FROM ${SGLANG_IMAGE} AS sglang
# SGLang kills itself when its scheduler fails. Process 1 cannot do that, so tini takes that place.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -r /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home kvtransfer \
    && install --directory --owner 10001 --group 10001 /cache /run/kvtransfer
COPY --from=wheel /dist/ /dist/
RUN python3 -m pip install --no-cache-dir --break-system-packages /dist/*.whl \
    --requirement /dist/ucx.txt
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    HF_HUB_DISABLE_TELEMETRY=1
WORKDIR /cache
USER 10001:10001
ENTRYPOINT ["tini", "--", "sglang", "serve"]


# Last, and so the default target.
FROM base AS cpu
# The default index has only torch's CUDA build, which runs on a CPU but brings gigabytes of
# libraries. Give this the address of PyTorch's index of CPU builds to leave them out.
ARG TORCH_INDEX=
RUN [ -z "$TORCH_INDEX" ] || pip install --no-cache-dir --constraint /dist/constraints.txt \
    --no-deps --index-url "$TORCH_INDEX" torch
RUN pip install --no-cache-dir --constraint /dist/constraints.txt \
    --requirement /dist/core.txt --requirement /dist/otel.txt --requirement /dist/valkey.txt
COPY --from=wheel /dist/*.whl /dist/
RUN pip install --no-cache-dir --no-deps /dist/*.whl
USER 10001:10001
