# A router, a prefill worker, a decode worker and a store, on the CPU. See docs/deployment.md.
#
#   docker compose up
#   docker compose up --scale prefill=2 --scale decode=3
#   docker compose --profile monitoring up
name: kvtransfer

x-container: &container
  build:
    context: .
    dockerfile: deploy/Dockerfile
    target: cpu
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *container
  # Every option can be set there as KVTRANSFER_<OPTION>, and so can HF_TOKEN.
  env_file:
    - path: .env
      required: false
  environment:
    KVTRANSFER_MODEL: ${KVTRANSFER_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    KVTRANSFER_TOKEN_FILE: /run/kvtransfer/token
    KVTRANSFER_HOST: 0.0.0.0
    KVTRANSFER_STORE: store:7100
  volumes:
    - token:/run/kvtransfer:ro
    - cache:/cache
  depends_on:
    token:
      condition: service_completed_successfully
  healthcheck:
    test: [CMD, curl, --silent, --fail-with-body, --noproxy, "*", "http://127.0.0.1:8000/ready"]
    interval: 5s
    timeout: 5s
    start_period: 30m # The first start downloads the model.
  restart: unless-stopped
  stop_grace_period: 35s # Beyond --shutdown-timeout.

x-worker: &worker
  <<: *daemon
  # Threads and the KV pool are sized from these.
  cpus: ${WORKER_CPUS:-2}
  mem_limit: ${WORKER_MEMORY:-3g}

services:
  token:
    <<: *container
    entrypoint: [sh, -ec]
    command:
      - |
        cd /run/kvtransfer
        test ! -s token || exit 0
        umask 077
        python -c 'import secrets; print(secrets.token_hex(32))' > token
    volumes:
      - token:/run/kvtransfer
    network_mode: none

  router:
    <<: *daemon
    command: [router, --port=8000, "--prefill=prefill:7100", "--decode=decode:7100"]
    ports:
      - 127.0.0.1:${ROUTER_PORT:-8000}:8000

  prefill:
    <<: *worker
    command: [prefill, --port=7100, --data-port=7101, --http-port=8000]

  decode:
    <<: *worker
    command: [decode, --port=7100, --data-port=7101, --http-port=8000]

  store:
    <<: *daemon
    command:
      - store
      - --port=7100
      - --pool-port=7110
      - --http-port=8000
      - --disk=/store
      - --disk-size=${KVTRANSFER_DISK_SIZE:-10GiB}
    volumes:
      - token:/run/kvtransfer:ro
      - cache:/cache
      - store:/store
    mem_limit: ${STORE_MEMORY:-2g} # Half of it becomes the memory tier.

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/helm/kvtransfer/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      # Whoever reaches it may look, and nobody can log in to change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/kvtransfer.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./deploy/monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/kvtransfer.yml:ro
      - ./deploy/monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/kvtransfer.yml:ro
      - ./deploy/helm/kvtransfer/monitoring/dashboard.json:/dashboards/kvtransfer.json:ro
    ports:
      - 127.0.0.1:3000:3000

volumes:
  token:
  cache:
  store:
  metrics:
