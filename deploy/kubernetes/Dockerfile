# Flink, with the Python workers and the jars of `linucb jars`. build.sh gives the arguments.
ARG PYTHON_VERSION
ARG FLINK_VERSION

FROM flink:${FLINK_VERSION}-java17 AS flink

# Flink's own image follows Ubuntu's Python, and constraints.txt is resolved for this one.
FROM python:${PYTHON_VERSION}-slim-bookworm AS installed
# Flink's entry point preloads libjemalloc.so, a name that only the -dev package has.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless gettext-base libjemalloc-dev \
    && rm -r /var/lib/apt/lists \
    && useradd --uid 9999 --user-group --home-dir /opt/flink flink
COPY pyproject.toml constraints.txt README.md /source/
COPY linucb /source/linucb
COPY pipeline /source/pipeline
COPY transforms /source/transforms
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -r /source
ENV LINUCB_CACHE_DIR=/opt/linucb

FROM installed AS jars
RUN apt-get update && apt-get install --yes --no-install-recommends openjdk-17-jdk-headless maven
RUN linucb jars
# For a manifest that names the jar and the worker by their paths.
COPY pipeline/runners/worker.sh /opt/linucb/
RUN ln --symbolic /opt/linucb/*/*.jar /opt/linucb/

FROM installed
COPY --from=flink --chown=flink:flink /opt/flink /opt/flink
COPY --from=flink /docker-entrypoint.sh /
COPY --from=jars /opt/linucb /opt/linucb

ENV FLINK_HOME=/opt/flink PATH=/opt/flink/bin:$PATH
ENV OPENBLAS_NUM_THREADS=1 POLARS_MAX_THREADS=1
USER 9999
WORKDIR /opt/flink
ENTRYPOINT ["/docker-entrypoint.sh"]
