# ortserve on the CPU, with Prometheus and Grafana. The secrets come from the shell or from deploy/.env.
name: ortserve

services:
  ortserve:
    image: ortserve:cpu
    # Never a stranger's image of the same name.
    pull_policy: build
    build:
      context: ..
      target: cpu
    environment:
      ORTSERVE_ADMIN_KEY: ${ORTSERVE_ADMIN_KEY:?set it to a long random text}
      ORTSERVE_PREDICT_KEY: ${ORTSERVE_PREDICT_KEY:-}
      ORTSERVE_GRPC_PORT: "8001"
    ports: ["8000:8000", "8001:8001"]
    volumes:
      - store:/data
      # Not a tmpfs: the server notes crashes here, and must find the notes after a restart.
      - scratch:/tmp
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Above drain_delay_s plus drain_timeout_s.
    stop_grace_period: 130s

  prometheus:
    image: prom/prometheus:v3.5.0
    # It has no login.
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the user admin}
      GF_SECURITY_SECRET_KEY: ${GRAFANA_SECRET_KEY:?set it to a long random text}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ortserve.json
      # By default, each of these talks to Grafana Labs or Gravatar.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  store:
  scratch:
  prometheus:
  grafana:
