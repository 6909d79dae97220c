apiVersion: 1
providers:
  - name: dinserve
    type: file
    options:
      path: /etc/grafana/dashboards
