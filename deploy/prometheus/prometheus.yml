global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: ortserve
    static_configs:
      - targets: ["ortserve:8000"]
