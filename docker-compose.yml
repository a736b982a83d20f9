# `make stack` runs these same commands as plain processes. It sets STACK_HOST, STACK_ROOT and the like, which you
# leave unset for Docker. `python -m infra prepare` writes the secrets to .env. docs/how-to/run-the-stack.md has the rest.
name: mera

x-quiet: &quiet
  AWS_EC2_METADATA_DISABLED: "true"
  DO_NOT_TRACK: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"
  HF_HUB_OFFLINE:  # Passed on only if it is set.
  HF_TOKEN: ${HF_TOKEN:-}
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  RAY_USAGE_STATS_ENABLED: "0"

x-s3: &s3
  AWS_ACCESS_KEY_ID: ${STACK_S3_KEY:?}
  AWS_SECRET_ACCESS_KEY: ${STACK_S3_SECRET:?}
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: http://${STACK_HOST:-s3}:${STACK_S3_PORT:-8333}

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${STACK_RAY_TOKEN:?}
  RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER: ${STACK_RAY_BEYOND_LOOPBACK:-1}

x-prefect: &prefect
  PREFECT_API_AUTH_STRING: mera:${STACK_PREFECT_PASSWORD:?}
  PREFECT_API_URL: &prefect-url http://${STACK_HOST:-prefect}:${STACK_PREFECT_PORT:-4200}/api

x-settings: &settings
  MERA_SERVICES__MLFLOW_URI: http://${STACK_HOST:-mlflow}:${STACK_MLFLOW_PORT:-5000}
  MERA_SERVICES__NEEDS_GPU: ${STACK_NEEDS_GPU:-false}
  MERA_SERVICES__STORE: s3://mera/workloads
  MERA_UI__GATEWAY_URL: http://${STACK_HOST:-gateway}:${STACK_GATEWAY_PORT:-8000}
  MERA_UI__MLFLOW_URL: http://127.0.0.1:${STACK_MLFLOW_PORT:-5000}
  MERA_UI__PREFECT_URL: http://127.0.0.1:${STACK_PREFECT_PORT:-4200}
  ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
  HOSTED_API_KEY: ${HOSTED_API_KEY:-}
  OPENAI_API_KEY: ${OPENAI_API_KEY:-}
  STUDENT_API_KEY: ${STACK_VLLM_KEY:?}

x-flows: &flows
  <<: [*quiet, *s3, *ray, *prefect, *settings]
  MERA_SERVICES__PREFECT_API_URL: *prefect-url
  MERA_SERVICES__RAY_ADDRESS: &ray-address ${STACK_HOST:-ray-head}:${STACK_RAY_PORT:-6379}

x-service: &service
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-mera: &mera
  <<: *service
  build: { context: ., dockerfile: infra/Dockerfile }
  user: "1000:1000"
  networks: [default, storage]

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 180s

x-words:
  workloads: &workloads ./workloads:/workloads:ro
  workload: &workload ${STACK_WORKLOADS:-/workloads}/${STACK_WORKLOAD:-main}
  get: &get import sys, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(sys.argv[1], timeout=5)
  connect: &connect import socket, sys; socket.create_connection(sys.argv[1].split(":"), 5)
  ready: &ready { condition: service_healthy }
  done: &done { condition: service_completed_successfully }
  gpu: &gpu { resources: { reservations: { devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }] } } }

services:
  postgres:
    <<: *service
    image: postgres:15.14-bookworm
    user: "999:999"
    environment:
      PGDATA: ${STACK_ROOT:-}/var/lib/postgresql/data/cluster
      PGHOST: 127.0.0.1
      PGPASSWORD: ${STACK_POSTGRES_PASSWORD:?}
      PGPORT: ${STACK_POSTGRES_PORT:-5432}
      PGUSER: mera
    entrypoint:
      - sh
      - -ec
      - |
        if [ ! -d "$$PGDATA" ]; then
          rm -rf "$$PGDATA.new"
          echo "$$PGPASSWORD" | initdb -D "$$PGDATA.new" -U mera -E UTF8 --locale=C -A scram-sha-256 --pwfile=/dev/stdin
          echo 'host all all all scram-sha-256' >> "$$PGDATA.new/pg_hba.conf"
          printf 'CREATE DATABASE mlflow\nCREATE DATABASE prefect\n' | postgres --single -D "$$PGDATA.new" postgres
          mv "$$PGDATA.new" "$$PGDATA"
        fi
        exec postgres -h ${STACK_HOST:-0.0.0.0} -k ''
    stop_signal: SIGINT
    healthcheck: { <<: *health, test: [CMD, pg_isready, -d, mlflow] }
    volumes: ["postgres:/var/lib/postgresql/data"]

  s3:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    user: "1000:1000"
    environment: *s3
    # Its S3 API has a login, but the gRPC port beside that has none. So only mera's own image shares its network.
    networks: [storage]
    entrypoint:
      - weed
      - server
      - -dir=${STACK_ROOT:-}/data
      - -ip=127.0.0.1
      - -master.port=${STACK_S3_MASTER_PORT:-9333}
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.port=${STACK_S3_VOLUME_PORT:-9334}
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -filer
      - -filer.port=${STACK_S3_FILER_PORT:-9335}
      - -s3
      - -s3.ip.bind=${STACK_HOST:-0.0.0.0}
      - -s3.port=${STACK_S3_PORT:-8333}
      - -s3.port.iceberg=0
    healthcheck:
      <<: *health
      test: [CMD, curl, -fs, --noproxy, "*", "http://127.0.0.1:${STACK_S3_PORT:-8333}/healthz"]
    ports: ["127.0.0.1:${STACK_S3_PORT:-8333}:${STACK_S3_PORT:-8333}"]
    volumes: ["s3:/data"]

  bucket:
    <<: *mera
    restart: "no"
    environment: { <<: [*quiet, *s3] }
    entrypoint:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "mera" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="mera")
    depends_on: { s3: *ready }

  mlflow:
    <<: *mera
    environment:
      <<: [*quiet, *s3]
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mera:${STACK_POSTGRES_PASSWORD:?}@${STACK_HOST:-postgres}:${STACK_POSTGRES_PORT:-5432}/mlflow
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    entrypoint:
      - mlflow
      - server
      - --host=${STACK_HOST:-0.0.0.0}
      - --port=${STACK_MLFLOW_PORT:-5000}
      - --allowed-hosts=mlflow:*,127.0.0.1:*,localhost:*
      - --artifacts-destination=s3://mera/mlflow
      - --workers=1
    healthcheck: { <<: *health, test: [CMD, python, -c, *get, "http://127.0.0.1:${STACK_MLFLOW_PORT:-5000}/health"] }
    ports: ["127.0.0.1:${STACK_MLFLOW_PORT:-5000}:${STACK_MLFLOW_PORT:-5000}"]
    depends_on: { postgres: *ready, bucket: *done }

  prefect:
    <<: *mera
    environment:
      <<: *quiet
      PREFECT_HOME: ${STACK_ROOT:-}/var/mera/prefect
      PREFECT_SERVER_API_AUTH_STRING: mera:${STACK_PREFECT_PASSWORD:?}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://mera:${STACK_POSTGRES_PASSWORD:?}@${STACK_HOST:-postgres}:${STACK_POSTGRES_PORT:-5432}/prefect
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: ${STACK_ROOT:-}/var/mera/prefect/ui
    entrypoint: [prefect, server, start, "--host=${STACK_HOST:-0.0.0.0}", "--port=${STACK_PREFECT_PORT:-4200}"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *get, "http://127.0.0.1:${STACK_PREFECT_PORT:-4200}/api/health"]
    ports: ["127.0.0.1:${STACK_PREFECT_PORT:-4200}:${STACK_PREFECT_PORT:-4200}"]
    depends_on: { postgres: *ready }

  ray-head:
    <<: *mera
    environment: { <<: [*quiet, *ray] }
    entrypoint:
      - python
      - -m
      - mera.tasks.node
      - --head
      - --port=${STACK_RAY_PORT:-6379}
      - --node-name=ray-head
      - --num-cpus=0
      - --num-gpus=0
      - --include-dashboard=false
      - --object-store-memory=536870912
      - --temp-dir=${STACK_RAY_DIR:-/tmp}/ray
    shm_size: 1gb
    healthcheck: { <<: *health, test: [CMD, python, -c, *connect, *ray-address] }

  ray-worker: &ray-worker
    <<: *mera
    environment: { <<: [*quiet, *s3, *ray] }
    entrypoint:
      - python
      - -m
      - mera.tasks.node
      - --address
      - *ray-address
      - --node-name=ray-worker
      - --node-manager-port=${STACK_RAY_WORKER_PORT:-6380}
      - --num-gpus=${STACK_WORKER_GPUS:-0}
      - --object-store-memory=536870912
    shm_size: 1gb
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *connect, "${STACK_HOST:-ray-worker}:${STACK_RAY_WORKER_PORT:-6380}"]
    volumes: [*workloads, "ray-worker:/var/mera"]
    depends_on: { ray-head: *ready }

  ray-gpu-worker:
    <<: *ray-worker
    profiles: [gpu]
    entrypoint: [python, -m, mera.tasks.node, --address, *ray-address, --node-name=ray-gpu-worker, --node-manager-port=6380]
    shm_size: 8gb
    deploy: *gpu
    healthcheck: { <<: *health, test: [CMD, python, -c, *connect, "ray-gpu-worker:6380"] }
    volumes: [*workloads, "ray-gpu-worker:/var/mera"]

  schedule:
    <<: *mera
    restart: "no"
    environment: { <<: *flows, MERA_SERVICES__DATA_DIR: "${STACK_ROOT:-}/var/mera/schedule" }
    working_dir: ${STACK_WORKLOADS:-/workloads}
    entrypoint:
      - sh
      - -ec
      - |
        for file in */mera.toml; do
          mera -C "$$(dirname "$$file")" schedule --pool mera --cron "$$0" || echo "$$file was NOT scheduled." >&2
        done
      - ${STACK_CRON:-0 3 * * *}
    volumes: [*workloads]
    depends_on: { prefect: *ready, bucket: *done }

  prefect-worker:
    <<: *mera
    environment:
      <<: *flows
      MERA_SERVICES__DATA_DIR: ${STACK_ROOT:-}/var/mera/prefect-worker
      PREFECT_HOME: ${STACK_ROOT:-}/var/mera/prefect-worker
      PREFECT_WORKER_QUERY_SECONDS: "3"
      PREFECT_WORKER_WEBSERVER_HOST: 127.0.0.1
      PREFECT_WORKER_WEBSERVER_PORT: ${STACK_WORKER_HEALTH_PORT:-8080}
    working_dir: *workload
    # A flow reaches Ray through a node on its own machine. This one takes no work, and rollbacks don't wait on it.
    entrypoint:
      - sh
      - -c
      - |
        while :; do
          python -m mera.tasks.node --address "$$MERA_SERVICES__RAY_ADDRESS" --node-name=prefect-worker \
            --num-cpus=0 --num-gpus=0 --object-store-memory=536870912
          sleep 2
        done &
        exec prefect worker start --pool mera --type process --install-policy never --with-healthcheck
    shm_size: 1gb
    healthcheck:
      <<: *health
      test: [CMD, python, -c, *get, "http://127.0.0.1:${STACK_WORKER_HEALTH_PORT:-8080}/health"]
    volumes: [*workloads, "prefect-worker:/var/mera"]
    depends_on: { prefect: *ready, mlflow: *ready, ray-head: *ready }

  gateway:
    <<: *mera
    environment:
      <<: [*quiet, *s3, *settings]
      MERA_GATEWAY__HOLDOUT:  # Passed on only if it is set.
      MERA_API_KEYS: ${STACK_GATEWAY_KEY:?}
      MERA_SERVICES__DATA_DIR: ${STACK_ROOT:-}/var/mera/gateway
    working_dir: *workload
    entrypoint: [mera, serve, "--host=${STACK_HOST:-0.0.0.0}", "--port=${STACK_GATEWAY_PORT:-8000}"]
    stop_grace_period: 60s
    healthcheck: { <<: *health, test: [CMD, python, -c, *get, "http://127.0.0.1:${STACK_GATEWAY_PORT:-8000}/healthz"] }
    ports: ["127.0.0.1:${STACK_GATEWAY_PORT:-8000}:${STACK_GATEWAY_PORT:-8000}"]
    volumes: [*workloads, "gateway:/var/mera"]
    depends_on: { bucket: *done }

  dashboard:
    <<: *mera
    environment:
      <<: [*quiet, *s3, *settings]
      MERA_SERVICES__DATA_DIR: ${STACK_ROOT:-}/var/mera/dashboard
      MERA_UI_PASSWORD: ${STACK_UI_PASSWORD:?}
    working_dir: *workload
    entrypoint: [mera, ui, "--host=${STACK_HOST:-0.0.0.0}", "--port=${STACK_UI_PORT:-8080}"]
    healthcheck: { <<: *health, test: [CMD, python, -c, *get, "http://127.0.0.1:${STACK_UI_PORT:-8080}/healthz"] }
    ports: ["127.0.0.1:${STACK_UI_PORT:-8080}:${STACK_UI_PORT:-8080}"]
    shm_size: 1gb  # A cycle that is started from its pages runs here, with a Ray of its own.
    volumes: [*workloads, "dashboard:/var/mera"]
    # Without a service that waits for it, `up --wait` would take the end of `schedule` for a failure.
    depends_on: { bucket: *done, schedule: *done }

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    user: "65534:65534"
    entrypoint:
      - sh
      - -ec
      - |
        cd "${STACK_ROOT:-}/prometheus"
        cat "${STACK_INFRA:-/infra}/prometheus/alerts.yml" > alerts.yml
        sed 's/127.0.0.1:8000/${STACK_HOST:-gateway}:${STACK_GATEWAY_PORT:-8000}/' \
          "${STACK_INFRA:-/infra}/prometheus/prometheus.yml" > prometheus.yml
        exec prometheus --config.file=prometheus.yml --storage.tsdb.path=data \
          --web.listen-address=${STACK_HOST:-0.0.0.0}:${STACK_PROMETHEUS_PORT:-9090}
    healthcheck:
      <<: *health
      test: [CMD, promtool, query, instant, "http://127.0.0.1:${STACK_PROMETHEUS_PORT:-9090}", up]
    ports: ["127.0.0.1:${STACK_PROMETHEUS_PORT:-9090}:${STACK_PROMETHEUS_PORT:-9090}"]
    volumes: ["./infra:/infra:ro", "prometheus:/prometheus"]

  grafana:
    <<: *service
    image: grafana/grafana:12.2.0
    user: "472:0"
    environment:
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: ${STACK_GRAFANA_PASSWORD:?}
      PROMETHEUS_URL: http://prometheus:${STACK_PROMETHEUS_PORT:-9090}
    healthcheck: { <<: *health, test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"] }
    ports: ["127.0.0.1:${STACK_GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./infra/grafana:/etc/grafana/provisioning:ro
      - ./dashboards/grafana:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

  vllm:
    <<: *service
    profiles: [gpu]
    image: vllm/vllm-openai:v0.11.0
    user: "1000:1000"
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      HOME: /tmp
      USER: mera
      VLLM_ALLOW_RUNTIME_LORA_UPDATING: "True"
      VLLM_API_KEY: ${STACK_VLLM_KEY:?}
      VLLM_NO_USAGE_STATS: "1"
    command:
      - --model=${STACK_STUDENT:-Qwen/Qwen3-1.7B}
      - --revision=${STACK_STUDENT_REVISION:-main}
      - --enable-lora
      - --max-lora-rank=64
      - --max-loras=3
      - --max-model-len=4096
      - --gpu-memory-utilization=0.4
    shm_size: 8gb
    deploy: *gpu
    healthcheck: { <<: *health, start_period: 900s, test: [CMD, python3, -c, *get, "http://127.0.0.1:8000/health"] }
    # vLLM loads an adapter only from a path, so it runs beside the gateway and reads that one's copies.
    volumes: ["gateway:/var/mera:ro"]

networks:
  storage:

volumes:
  dashboard:
  gateway:
  grafana:
  postgres:
  prefect-worker:
  prometheus:
  ray-gpu-worker:
  ray-worker:
  s3:
