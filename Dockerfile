FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# Without the default features there is no downloader for `shoal dev`.
RUN CARGO_PROFILE_PRODUCTION_STRIP=symbols \
    cargo build --locked --profile production --package kube-shoal --no-default-features \
 && deploy/rootfs target/production/shoal /image

FROM scratch
COPY --from=build /image /
COPY LICENSE /
USER 65532:65532
EXPOSE 10270 10271
ENTRYPOINT ["/usr/bin/shoal"]
