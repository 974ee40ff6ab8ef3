apiVersion: 1
providers:
  - name: ortserve
    type: file
    options:
      path: /etc/grafana/dashboards
