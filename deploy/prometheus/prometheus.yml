global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dinserve
    static_configs:
      - targets: ["dinserve:8000"]
    # For a server with keys, mount a file that holds one of its scoring keys:
    # authorization:
    #   credentials_file: /run/secrets/dinserve-key
