# On top of compose.yaml: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  ortserve:
    image: ortserve:gpu
    build:
      target: gpu
    environment:
      # A missing card is then an error, and not a quiet move to the CPU.
      ORTSERVE_DEVICE: gpu
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
