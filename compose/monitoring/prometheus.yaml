global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: anycard
    authorization: {credentials_file: /tmp/key}
    static_configs:
      - targets: ["server:8000"]
