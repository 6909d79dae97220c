# Publishes the synthetic demo model to Redis, and serves it through the cache on http://127.0.0.1:8000.
# Redis also keeps users' events, beginning with the demo's clicks.
# For your own model: BUNDLE=./my-bundle docker compose up
x-dinserve: &dinserve
  build: .
  environment:
    DINSERVE_ADMIN_KEY: ${DINSERVE_ADMIN_KEY:-}
    DINSERVE_ALLOW_ANONYMOUS: "true" # Safe here, because ports are published to loopback only.
    DINSERVE_BUNDLE: /bundle
    DINSERVE_EVENTS: redis://redis:6379
    DINSERVE_EVENTS_PREFIX: events${BUNDLE:+-own} # Your own model doesn't get the synthetic clicks.
    DINSERVE_REDIS_URL: redis://redis:6379
    DINSERVE_UPDATE_LOG: /home/dinserve/updates.sqlite
  volumes:
    - ${BUNDLE:-./service/dinserve/cli/demo_bundle}:/bundle:ro
    - home:/home/dinserve

services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 1s
      retries: 120
    restart: unless-stopped

  publish:
    <<: *dinserve
    command: [publish, /bundle]
    healthcheck:
      disable: true
    depends_on:
      redis:
        condition: service_healthy

  demo-clicks:
    <<: *dinserve
    command: [demo, --only-load, --events-prefix, events]
    healthcheck:
      disable: true
    depends_on:
      redis:
        condition: service_healthy

  # After Redis restarts, replies are marked stale until a command has checked it against the update log.
  catch-up:
    <<: *dinserve
    entrypoint: [sh, -c, "while true; do dinserve update /bundle > /dev/null; sleep 60; done"]
    init: true
    healthcheck:
      disable: true
    depends_on:
      publish:
        condition: service_completed_successfully
    restart: unless-stopped

  dinserve:
    <<: *dinserve
    ports:
      - 127.0.0.1:8000:8000
    depends_on: &prepared
      publish:
        condition: service_completed_successfully
      demo-clicks:
        condition: service_completed_successfully
    restart: unless-stopped

  # docker compose --profile gpu up dinserve-gpu: the same, on the first card and on port 8001
  dinserve-gpu:
    <<: *dinserve
    profiles: [gpu]
    build:
      context: .
      target: gpu
    ports:
      - 127.0.0.1:8001:8000
    depends_on: *prepared
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    restart: unless-stopped

  # docker compose --profile monitoring up: alerts on port 9090, and a dashboard on port 3000
  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    environment:
      # Anyone on this machine may look, and nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/dinserve.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on:
      - prometheus
    restart: unless-stopped

volumes:
  home: # The update log and the compiled kernels
  prometheus:
  redis:
