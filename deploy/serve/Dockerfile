# `linucb serve`. NOT BUILT here: see docs/serve.md. From the checkout, with the version of deploy/images.env:
#   docker build --file deploy/serve/Dockerfile --build-arg PYTHON_VERSION=... --tag linucb-serve .
#   docker run --env LINUCB_API_KEY --publish 8080:8080 --volume linucb:/data linucb-serve \
#       --model live.avro --data loop --features young,mobile
ARG PYTHON_VERSION

FROM python:${PYTHON_VERSION}-slim-bookworm
COPY pyproject.toml constraints.txt README.md /source/
COPY linucb /source/linucb
COPY pipeline /source/pipeline
COPY transforms /source/transforms
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[kafka]' \
    && rm -r /source \
    && useradd --uid 9999 --user-group linucb \
    && install --directory --owner linucb --group linucb /data

ENV NUMBA_CACHE_DIR=/tmp/numba POLARS_MAX_THREADS=1
USER 9999
WORKDIR /data
EXPOSE 8080
ENTRYPOINT ["linucb", "serve", "--host=0.0.0.0", "--port=8080"]
