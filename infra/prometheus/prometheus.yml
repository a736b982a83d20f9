global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each workload. The alerts expect its name to start with mera.
  - job_name: mera-gateway
    static_configs:
      - targets: ["127.0.0.1:8000"]
