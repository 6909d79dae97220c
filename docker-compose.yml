# Serves the synthetic demo model on http://127.0.0.1:8000. For your own: BUNDLE=./my-bundle docker compose up
services:
  dinserve:
    build: .
    ports:
      - 127.0.0.1:8000:8000
    environment:
      DINSERVE_BUNDLE: /bundle
    volumes:
      - ${BUNDLE:-./service/dinserve/demo_bundle}:/bundle:ro
    restart: unless-stopped
