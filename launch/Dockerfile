# From the repository's root: docker build -f launch/Dockerfile -t lockstep .
# The devel image, since at run time FlashInfer needs nvcc, and Triton a C compiler and Python.h.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends curl python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/lockstep
ENV PATH=/opt/lockstep/bin:$PATH
RUN --mount=target=/source,rw pip install --no-cache-dir /source

# Models and compiled kernels are all kept under the home folder.
ENV HOME=/cache
VOLUME /cache
EXPOSE 30000
HEALTHCHECK --interval=10s --timeout=2s --start-period=1h \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:30000/health"]
ENTRYPOINT ["python", "-m", "launch.supervise", \
    "torchrun", "--standalone", "--nproc-per-node=gpu", "-m", "serve", "--host=0.0.0.0"]
