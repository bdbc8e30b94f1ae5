# An agent whose only way out is Postern, with no rules on the host: docker compose run --rm agent
services:
  agent:
    image: ${AGENT_IMAGE:-python:3-slim}
    entrypoint: [sh, -c, '. /run/postern/env && exec "$$@"', sh]
    command: [sh]
    networks: [inside]
    # Without a server of its own, Docker's resolver may look names up from the host.
    dns: [127.0.0.1]
    cap_drop: [NET_RAW]
    volumes: ["session:/run/postern:ro"]
    depends_on:
      host: { condition: service_completed_successfully }
      session: { condition: service_completed_successfully }

  # Without this setting, the host would take UDP from the agent, though it has no address on that network.
  host:
    image: ${POSTERN_IMAGE:-postern}
    entrypoint: [sh, -c]
    command:
      - |
        grep -q '[12]' /proc/sys/net/ipv4/conf/all/rp_filter /proc/sys/net/ipv4/conf/default/rp_filter && exit
        echo "On the host, run: sysctl -w net.ipv4.conf.all.rp_filter=2" >&2
        exit 1
    network_mode: host

  # Makes a session, and leaves its variables and the CA for the agent.
  session:
    image: ${POSTERN_IMAGE:-postern}
    user: root
    entrypoint: [sh, -ec]
    command:
      - |
        postern session create --way connect --ca-bundle /run/postern/ca.crt >/run/postern/env
        cat /var/lib/postern/ca.crt /etc/ssl/certs/ca-certificates.crt >/run/postern/ca.crt
    network_mode: service:postern
    volumes: ["./postern.toml:/etc/postern/postern.toml:ro", "state:/var/lib/postern:ro", "session:/run/postern"]
    depends_on:
      postern: { condition: service_healthy }

  postern:
    image: ${POSTERN_IMAGE:-postern}
    environment: [ANTHROPIC_API_KEY]
    networks: [inside, outside]
    # It is on both networks, and must not route between them.
    sysctls: { net.ipv4.ip_forward: 0 }
    volumes: ["./postern.toml:/etc/postern/postern.toml:ro", "state:/var/lib/postern"]
    healthcheck:
      test: [CMD, postern, session, list]
      interval: 2s
      retries: 30

networks:
  inside:
    internal: true
    # The host gets no address here, or the agent could reach its ports.
    driver_opts: { com.docker.network.bridge.inhibit_ipv4: "true" }
  outside: {}

volumes:
  state: {}
  session: {}
