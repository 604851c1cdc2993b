# A whole Prometheus config for rocecc. Copy its two parts into yours, and list your hosts.
rule_files:
  - alerts.yml

scrape_configs:
  # The alert for a daemon that is down looks for this name.
  - job_name: rocecc
    scrape_interval: 15s
    static_configs:
      - targets: ["localhost:14791"]
