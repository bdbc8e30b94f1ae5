# From the top of the repository: docker build -f deploy/Dockerfile -t postern .
ARG BASE=docker.io/library/debian:bookworm-slim

# deploy/release/build gives its own files in place of this stage.
FROM docker.io/library/rust:1.95-bookworm AS release
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    RUSTFLAGS="-C target-feature=+crt-static" cargo build --locked --release --target host-tuple && \
    install -Ds target/*/release/postern /out/bin/postern && \
    install -Dm644 -t /out/share/doc/postern LICENSE && \
    python3 deploy/release/notices.py >/out/share/doc/postern/NOTICES && \
    install -Dm644 -t /out/certs /etc/ssl/certs/ca-certificates.crt

FROM $BASE
COPY --from=release /out/certs /etc/ssl/certs/
COPY --from=release /out/bin /usr/bin/
COPY --from=release /out/share/doc/postern/LICENSE /out/share/doc/postern/NOTICES /usr/share/doc/postern/
COPY deploy/container.toml /etc/postern/postern.toml
RUN install -d -o 65532 -g 65532 -m 0700 /var/lib/postern
USER 65532:65532
VOLUME /var/lib/postern
ENV POSTERN_CONFIG=/etc/postern/postern.toml
EXPOSE 3128 9464
ENTRYPOINT ["postern"]
CMD ["serve"]
