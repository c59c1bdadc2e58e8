# MODEL=Qwen/Qwen2.5-7B-Instruct docker compose -f launch/compose.yaml up
name: lockstep

services:
  server:
    build:  # the image brings the health check
      context: ..
      dockerfile: launch/Dockerfile
    command:
      - --model-path=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --drain-timeout=120
    stop_grace_period: 130s  # the drain, and time to exit
    restart: on-failure:3
    environment: [HF_TOKEN, LOCKSTEP_API_KEY]
    ports: ["127.0.0.1:30000:30000"]
    shm_size: 8gb  # for NCCL between the ranks
    volumes: ["cache:/cache"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  cache:
