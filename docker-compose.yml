# Airflow with Celery, a Spark cluster and a trainer. docs/deploy.md says how to start it.
name: gme

x-gme: &gme
  image: gme-pipeline:0.1.0
  pull_policy: never # `migrate` builds it
  init: true
  restart: unless-stopped
  volumes:
    - ${GME_PROJECT:?the folder with gme.yml, the logs and the warehouse}:/project
    - airflow-logs:/home/gme/airflow/logs

x-airflow: &airflow
  <<: *gme
  env_file: [{path: "${GME_PROJECT}/gme.env", required: false}] # the variables that gme.yml names
  environment:
    GME_CONFIG: /project/gme.yml
    SPARK_MASTER: spark://spark-master:7077 # for `spark: {master: "${SPARK_MASTER}"}`
    SPARK_EXECUTOR_MEMORY: ${SPARK_EXECUTOR_MEMORY:-4g}
    AIRFLOW__CORE__EXECUTOR: CeleryExecutor
    AIRFLOW__CORE__LOAD_EXAMPLES: "false"
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__FERNET_KEY: ${AIRFLOW_FERNET_KEY:?}
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /tmp/passwords.json
    AIRFLOW__API__SECRET_KEY: ${AIRFLOW_SECRET:?}
    AIRFLOW__API_AUTH__JWT_SECRET: ${AIRFLOW_SECRET:?}
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:${POSTGRES_PASSWORD:?}@postgres/airflow
    AIRFLOW__CELERY__RESULT_BACKEND: db+postgresql+psycopg2://airflow:${POSTGRES_PASSWORD:?}@postgres/airflow
    AIRFLOW__CELERY__BROKER_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/0
    AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT: "86400" # in a backfill, nights queue for the one trainer
    AIRFLOW_ADMIN_PASSWORD: ${AIRFLOW_ADMIN_PASSWORD:?}
    # For a bucket. Each is passed on if it is set.
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_REGION:
    AWS_ENDPOINT_URL:
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-checks: &checks {interval: 30s, timeout: 30s, retries: 5, start_period: 60s}

x-trainer: &trainer
  <<: *airflow
  command: airflow celery worker --queues gpu --concurrency 1 --skip-serve-logs
  shm_size: 2gb # for the ranks of torchrun
  healthcheck: &worker-check
    <<: *checks
    test: celery --app airflow.providers.celery.executors.celery_executor.app inspect ping -d "celery@$$(hostname)"

services:
  postgres:
    image: postgres:16.4-bookworm
    restart: unless-stopped
    environment: {POSTGRES_USER: airflow, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD:?}"}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {<<: *checks, interval: 5s, test: pg_isready -h 127.0.0.1 -U airflow}

  redis:
    image: redis:7.4.1-bookworm
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --requirepass, "${REDIS_PASSWORD:?}"]
    volumes: [redis:/data] # queued tasks outlast `down`
    environment: {REDISCLI_AUTH: "${REDIS_PASSWORD:?}"}
    healthcheck: {<<: *checks, interval: 5s, test: redis-cli ping | grep PONG}

  migrate:
    <<: *airflow
    pull_policy: build
    build:
      context: .
      args: {UID: "${GME_UID:-1000}", TORCH_INDEX: "${GME_TORCH_INDEX:-}"}
    restart: "no"
    command: airflow db migrate
    depends_on:
      postgres: {condition: service_healthy}

  api-server:
    <<: *airflow
    command:
      - sh
      - -c
      - printf '{"admin":"%s"}' "$$AIRFLOW_ADMIN_PASSWORD" > /tmp/passwords.json && exec airflow api-server
    ports: ["127.0.0.1:8080:8080"]
    healthcheck: {<<: *checks, test: "curl -fs http://127.0.0.1:8080/api/v2/version"}

  dag-processor:
    <<: *airflow
    command: airflow dag-processor
    healthcheck: {<<: *checks, test: airflow jobs check --job-type DagProcessorJob --local}

  scheduler:
    <<: *airflow
    command: airflow scheduler
    healthcheck: {<<: *checks, test: airflow jobs check --job-type SchedulerJob --local}

  worker:
    <<: *airflow
    command: airflow celery worker --queues default --concurrency 4 --skip-serve-logs
    healthcheck: *worker-check

  # The DAG gme_refresh, with `refresh: {every_minutes: 15}` and `airflow: {refresh_queue: refresh}`.
  refresher:
    <<: *airflow
    command: airflow celery worker --queues refresh --concurrency 1 --skip-serve-logs
    healthcheck: *worker-check

  # Runs unless a profile is chosen, and trains on the CPU.
  trainer:
    <<: *trainer
    profiles: ["", cpu]

  gpu-trainer:
    <<: *trainer
    profiles: [gpu]
    # With a missing card or an old driver, it stops with PyTorch's error rather than train on the CPU.
    command:
      - sh
      - -c
      - >-
        python -c "import torch; torch.ones(1, device='cuda').add(1).item()"
        && exec airflow celery worker --queues gpu --concurrency 1 --skip-serve-logs
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  spark-master:
    <<: *gme
    command: spark-class org.apache.spark.deploy.master.Master --host spark-master --webui-port 8081
    environment: {SPARK_MASTER_OPTS: -Dspark.master.rest.enabled=false}
    ports: ["127.0.0.1:8081:8081"]
    healthcheck: {<<: *checks, test: "curl -fs http://spark-master:8081/json/"}

  spark-worker:
    <<: *gme
    command: spark-class org.apache.spark.deploy.worker.Worker spark://spark-master:7077 --webui-port 8082 --work-dir /tmp/work
    environment: {SPARK_WORKER_OPTS: -Dspark.worker.cleanup.enabled=true}
    depends_on:
      spark-master: {condition: service_healthy}
    healthcheck: {<<: *checks, test: "curl -fs http://spark-worker:8082/json/"}

  # A bucket named gme, at http://s3:8333. Only its S3 port leaves the container, and it does not start without a key.
  s3:
    image: chrislusf/seaweedfs:4.18
    profiles: [s3]
    restart: unless-stopped
    entrypoint: [sh, -c]
    command:
      - >-
        test -n "$$AWS_ACCESS_KEY_ID" -a -n "$$AWS_SECRET_ACCESS_KEY" && exec weed server -s3 -dir=/data
        -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=0.0.0.0 -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: {AWS_ACCESS_KEY_ID: null, AWS_SECRET_ACCESS_KEY: null}
    volumes: [s3:/data]
    ports: ["127.0.0.1:8333:8333"]
    healthcheck:
      <<: *checks
      interval: 5s
      test: curl -fsI http://127.0.0.1:8888/buckets/gme/ || curl -fs -X POST http://127.0.0.1:8888/buckets/gme/

volumes:
  s3:
  postgres:
  redis:
  airflow-logs:
