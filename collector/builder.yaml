# A Collector with just the components that config.yaml uses, for go.opentelemetry.io/collector/cmd/builder.
# Every module is on the release of the image in deploy/compose.yaml.
dist:
  name: otelcol-spendbrake
  description: OpenTelemetry Collector for spendbrake
  version: 0.165.0
  output_path: ./build

receivers:
  - gomod: go.opentelemetry.io/collector/receiver/otlpreceiver v0.165.0

processors:
  - gomod: go.opentelemetry.io/collector/processor/batchprocessor v0.165.0

exporters:
  - gomod: go.opentelemetry.io/collector/exporter/otlphttpexporter v0.165.0

extensions:
  - gomod: github.com/open-telemetry/opentelemetry-collector-contrib/extension/storage/filestorage v0.165.0

providers:
  - gomod: go.opentelemetry.io/collector/confmap/provider/envprovider v1.71.0
  - gomod: go.opentelemetry.io/collector/confmap/provider/fileprovider v1.71.0
