# For those who want their own image. `tailrace image` builds a smaller one, without Docker.
# SageMaker takes only Docker's own manifest: docker build --provenance=false --output type=docker --tag NAME .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/tailrace /usr/local/bin/
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
ENV TAILRACE_IN_CONTAINER=1
EXPOSE 8080
ENTRYPOINT ["tailrace"]
CMD ["serve"]
