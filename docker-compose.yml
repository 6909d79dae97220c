# Publishes the synthetic demo model to Redis, and serves it through the cache on http://127.0.0.1:8000.
# For your own model: BUNDLE=./my-bundle docker compose up
x-dinserve: &dinserve
  build: .
  environment:
    DINSERVE_BUNDLE: /bundle
    DINSERVE_REDIS_URL: redis://redis:6379
    DINSERVE_UPDATE_LOG: /home/dinserve/updates.sqlite
  volumes:
    - ${BUNDLE:-./service/dinserve/demo_bundle}:/bundle:ro
    - home:/home/dinserve

services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes"]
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

  dinserve:
    <<: *dinserve
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      publish:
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
    depends_on:
      publish:
        condition: service_completed_successfully
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    restart: unless-stopped

volumes:
  home: # The update log and the compiled kernels
  redis:
