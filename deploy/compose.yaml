# docker compose up --detach. docs/deploying.md explains the parts.
name: spendbrake

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, unlike the default

x-after-setup: &after-setup
  depends_on:
    setup:
      condition: service_completed_successfully

x-spendbrake: &spendbrake
  <<: *service
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

x-checks: &checks
  interval: 10s
  timeout: 5s
  start_period: 60s

services:
  setup:
    image: busybox:1.37.0
    network_mode: none
    working_dir: /volumes
    command: [sh, /setup.sh]
    volumes:
      - ./setup.sh:/setup.sh:ro
      - passwords:/volumes/passwords
      - collector:/volumes/collector
      - jaeger:/volumes/jaeger

  # Its image has no shell for a health check. Prometheus watches it.
  collector:
    <<: [*service, *after-setup]
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/otelcol-contrib/config.yaml]
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    volumes:
      - ../collector/config.yaml:/etc/otelcol-contrib/config.yaml:ro
      - collector:/var/lib/collector

  sidecar:
    <<: *spendbrake
    environment:
      SPENDBRAKE_SIDECAR_PRIVATE_NETWORK: "true" # it publishes no port
      SPENDBRAKE_SIDECAR_LABELS: ${SPENDBRAKE_SIDECAR_LABELS:-tenant}
      SPENDBRAKE_SIDECAR_RETENTION_DAYS: ${SPENDBRAKE_SIDECAR_RETENTION_DAYS:-}
      SPENDBRAKE_SIDECAR_MAX_LABEL_VALUES: ${SPENDBRAKE_SIDECAR_MAX_LABEL_VALUES:-}
      SPENDBRAKE_SIDECAR_MAX_SERIES: ${SPENDBRAKE_SIDECAR_MAX_SERIES:-}
      SPENDBRAKE_SIDECAR_MAX_LABEL_TOTALS: ${SPENDBRAKE_SIDECAR_MAX_LABEL_TOTALS:-}
      SPENDBRAKE_SIDECAR_MAX_SHOWN: ${SPENDBRAKE_SIDECAR_MAX_SHOWN:-}
    volumes:
      - sidecar:/data
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4318/healthz')"]

  console:
    <<: [*spendbrake, *after-setup]
    command: [spendbrake, ui]
    environment:
      SPENDBRAKE_LEDGER: ${SPENDBRAKE_UI_LEDGER:-sqlite:////data/ledger.db} # the demo's, until you name yours
      SPENDBRAKE_UI_HOST: 0.0.0.0
      SPENDBRAKE_UI_URL: ${SPENDBRAKE_BASE_URL:-http://localhost}:4380
      SPENDBRAKE_UI_TOKEN_FILE: /passwords/console
      SPENDBRAKE_UI_READ_ONLY: ${SPENDBRAKE_UI_READ_ONLY:-}
    ports:
      - ${SPENDBRAKE_BIND:-127.0.0.1}:4380:4380
    volumes:
      - passwords:/passwords:ro
      - demo:/data
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4380/healthz')"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.13.2
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=400d
      - --web.external-url=${SPENDBRAKE_BASE_URL:-http://localhost}:9090 # the alerts' links follow it
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.33.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yaml
      - --storage.path=/alertmanager
      - --web.external-url=${SPENDBRAKE_BASE_URL:-http://localhost}:9093
      - --cluster.listen-address=
    ports:
      - 127.0.0.1:9093:9093
    volumes:
      - ./alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9093/-/ready"]

  notifications:
    <<: *spendbrake
    command: [python, /notifications.py, 0.0.0.0, "9095"]
    volumes:
      - ./notifications.py:/notifications.py:ro

  grafana:
    <<: [*service, *after-setup]
    image: grafana/grafana:13.1.3
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /passwords/grafana
      GF_SERVER_ROOT_URL: ${SPENDBRAKE_BASE_URL:-http://localhost}:3000
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/spend.json
      GF_FEATURE_TOGGLES_ENABLE: prometheusSpecialCharsInLabelValues # or a quote in a chosen id breaks the queries
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports:
      - ${SPENDBRAKE_BIND:-127.0.0.1}:3000:3000
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/spendbrake.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/spendbrake.yaml:ro
      - ../dashboards/json:/etc/grafana/dashboards:ro
      - passwords:/passwords:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

  jaeger:
    <<: [*service, *after-setup]
    image: jaegertracing/jaeger:2.19.0 # 2.21 drops the API that Grafana's data source uses
    command: [--config=/etc/jaeger/config.yaml]
    environment:
      OTEL_TRACES_SAMPLER: always_off # or it traces its own queries
    ports:
      - ${SPENDBRAKE_BIND:-127.0.0.1}:16686:16686
    volumes:
      - ./jaeger.yaml:/etc/jaeger/config.yaml:ro
      - jaeger:/var/lib/jaeger

  demo:
    <<: *spendbrake
    profiles: [demo]
    command: [python, /demo.py]
    environment:
      SPENDBRAKE_OTLP_ENDPOINT: http://collector:4318
      SPENDBRAKE_LEDGER: sqlite:////data/ledger.db
      SPENDBRAKE_RECORD_LABELS: tenant
    volumes:
      - ./demo.py:/demo.py:ro
      - demo:/data
    depends_on: [collector]

  valkey:
    <<: [*service, *after-setup]
    profiles: [valkey]
    image: valkey/valkey:9.0.4-alpine
    command: [valkey-server, /etc/valkey.conf]
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - ./valkey.conf:/etc/valkey.conf:ro
      - passwords:/passwords:ro
      - valkey:/data
    healthcheck:
      <<: *checks
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /passwords/valkey) valkey-cli ping | grep -q PONG"]

  postgres:
    <<: [*service, *after-setup]
    profiles: [postgres]
    image: postgres:17.6-alpine
    environment:
      POSTGRES_USER: spendbrake
      POSTGRES_PASSWORD_FILE: /passwords/postgres
    ports:
      - 127.0.0.1:5432:5432
    volumes:
      - passwords:/passwords:ro
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *checks
      test: [CMD, pg_isready, --host=127.0.0.1, --username=spendbrake]

volumes:
  alertmanager:
  collector:
  demo:
  grafana:
  jaeger:
  passwords:
  postgres:
  prometheus:
  sidecar:
  valkey:
