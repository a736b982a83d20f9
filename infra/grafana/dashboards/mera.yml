apiVersion: 1
providers:
  - { name: mera, type: file, options: { path: /etc/grafana/dashboards } }
