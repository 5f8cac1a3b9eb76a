# A whole stack with simulated traffic: docker compose -f deploy/compose.yaml up --build
name: spanjoin

x-spanjoin: &spanjoin
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped

x-kafka-client: &kafka-client
  SPANJOIN_BROKER: kafka:9092
  SPANJOIN_RETENTION: 6h

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://:9092,CONTROLLER://:9093,HOST://:9094
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:9092,HOST://127.0.0.1:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9094:9094"]
    volumes: ["kafka:/var/lib/kafka/data"]

  worker:
    <<: *spanjoin
    command: [worker, --listen=0.0.0.0:9464, --state-dir=/var/lib/spanjoin/worker, --settings=/etc/spanjoin/settings.toml]
    environment: *kafka-client
    ports: ["127.0.0.1:9464:9464"]
    volumes: ["./settings.toml:/etc/spanjoin/settings.toml:ro"]
    depends_on: [kafka]

  # The simulated MindIE server. Its profiler's configuration is copied, since `ship` rewrites it when it rotates.
  server:
    <<: *spanjoin
    entrypoint: [sh, -ec]
    command:
      - |
        mkdir -p /var/lib/spanjoin/profiler
        cd /var/lib/spanjoin/profiler
        test -e config.json || echo '{"enable": 1, "prof_dir": "/var/lib/spanjoin/profiler"}' > config.json
        exec python -m streams.demo.server . --profiler-config=config.json
    healthcheck:
      test: [CMD, test, -s, /var/lib/spanjoin/profiler/config.json]
      interval: 5s
    volumes: ["host:/var/lib/spanjoin"]

  ship:
    <<: *spanjoin
    command:
      - ship
      - /var/lib/spanjoin/profiler
      - --service=demo
      - --listen=0.0.0.0:9465
      - --state-dir=/var/lib/spanjoin/ship
      - --rotate-at=1GiB
      - --profiler-config=/var/lib/spanjoin/profiler/config.json
    environment: *kafka-client
    volumes: ["host:/var/lib/spanjoin"]
    depends_on:
      kafka: {condition: service_started}
      server: {condition: service_healthy}

  monitoring:
    <<: *spanjoin
    restart: "no"
    command:
      - monitoring
      - --out=/var/lib/spanjoin
      - --settings=/etc/spanjoin/settings.toml
      - --scrape=worker:9464
      - --scrape=ship:9465
      - --prometheus-url=http://prometheus:9090
      - --grafana-dir=/monitoring/grafana
    environment: [SPANJOIN_WEBHOOK]
    volumes: ["./settings.toml:/etc/spanjoin/settings.toml:ro", "monitoring:/var/lib/spanjoin"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command:
      - --config.file=/monitoring/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
      - --enable-feature=exemplar-storage
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["monitoring:/monitoring:ro", "prometheus:/prometheus"]
    depends_on:
      monitoring: {condition: service_completed_successfully}

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_PATHS_PROVISIONING: /monitoring/grafana
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /monitoring/grafana/dashboards/spanjoin/spanjoin-fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["monitoring:/monitoring:ro"]
    depends_on:
      monitoring: {condition: service_completed_successfully}

volumes:
  host:
  kafka:
  monitoring:
  prometheus:
