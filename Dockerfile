# One image for Airflow, its workers and Spark, so that drivers and executors run the same code.
FROM python:3.11.9-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps curl \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt pyproject.toml README.md LICENSE /src/
COPY dags /src/dags
COPY gme_core /src/gme_core
COPY jobs /src/jobs
COPY schemas /src/schemas
COPY src /src/src
ARG TORCH_INDEX=""
RUN if [ -n "$TORCH_INDEX" ]; then pip install --no-cache-dir -c /src/constraints.txt --no-deps -i "$TORCH_INDEX" torch; fi \
    && pip install --no-cache-dir -c /src/constraints.txt '/src[airflow,celery,encoder,feast,kubernetes,onnx]'
# Spark's connectors to buckets.
ENV GME_JARS=/opt/gme/jars
RUN python -m gme_pipeline.jobs.runtime.connectors && chmod -R a+rX /opt/gme

ARG UID=1000
RUN useradd --non-unique --uid "$UID" --create-home gme \
    && mkdir -p /home/gme/airflow/dags /home/gme/airflow/logs \
    && echo "from gme_pipeline.dags.gme_nightly import dag  # an Airflow DAG" > /home/gme/airflow/dags/gme.py \
    && echo "from gme_pipeline.dags.gme_refresh import dag  # an Airflow DAG" > /home/gme/airflow/dags/gme_refresh.py \
    && chown -R gme /home/gme
USER gme
WORKDIR /home/gme
