# For Compose, whose DNS gives each service's name the addresses of all its replicas.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: kvtransfer
    dns_sd_configs:
      - names: [router, prefill, decode, store]
        type: A
        port: 8000
        refresh_interval: 5s
    relabel_configs:
      - source_labels: [__meta_dns_name, __address__]
        separator: " "
        target_label: instance
