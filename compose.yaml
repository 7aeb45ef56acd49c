# Prefect, MLflow, PostgreSQL and a worker. Set POSTGRES_PASSWORD (letters and digits), then `docker compose up`.
# Once MODEL has a champion, set PIPELINE_SERVE_TOKEN too, then `docker compose up scoring`.
x-pipeline: &pipeline
  build:
    context: .
    args: [TORCH_INDEX]
  restart: unless-stopped

x-no-telemetry: &no-telemetry
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_DB: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    configs:
      - source: prefect-database
        target: /docker-entrypoint-initdb.d/prefect.sql
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 5s
      retries: 20

  mlflow:
    <<: *pipeline
    command: mlflow server --host 0.0.0.0 --port 5000 --workers 2 --artifacts-destination /data/artifacts
    environment:
      <<: *no-telemetry
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://postgres:${POSTGRES_PASSWORD}@postgres/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["artifacts:/data"]
    depends_on:
      postgres: {condition: service_healthy}

  prefect:
    <<: *pipeline
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      <<: *no-telemetry
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://postgres:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /data/ui
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200,http://localhost:4200
      PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED: "true"
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 30

  worker:
    <<: *pipeline
    command:
      - sh
      - -c
      - >-
        prefect work-pool create regression --type process --overwrite
        && prefect --no-prompt deploy --all
        && exec prefect worker start --pool regression --limit 2
    environment:
      <<: *no-telemetry
      PREFECT_API_URL: http://prefect:4200/api
      MLFLOW_TRACKING_URI: http://mlflow:5000
      # For links: the URLs that a browser on the host uses.
      PREFECT_UI_URL: http://127.0.0.1:4200
      PIPELINE_MLFLOW_UI_URL: http://127.0.0.1:5000
    volumes: ["worker:/data"]
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_started}

  scoring:
    <<: *pipeline
    profiles: [scoring]
    command: [pipeline, serve, "${MODEL:-abalone}", --host, 0.0.0.0, --port, "5001"]
    environment:
      <<: *no-telemetry
      MLFLOW_TRACKING_URI: http://mlflow:5000
      PIPELINE_SERVE_TOKEN: ${PIPELINE_SERVE_TOKEN:-}  # The server refuses to start if this is empty.
    ports: ["127.0.0.1:5001:5001"]
    stop_grace_period: 1m
    depends_on:
      mlflow: {condition: service_started}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5001/health')"]
      interval: 10s
      start_period: 1m

configs:
  prefect-database:
    content: CREATE DATABASE prefect;

volumes:
  postgres:
  artifacts:
  worker:
