# The image of the sidecar and the console. Build it from the repository's root: docker build -f deploy/Dockerfile .
FROM python:3.15.1-slim-trixie AS base

FROM base AS build
COPY . /source
RUN python -m venv /opt/spendbrake && /opt/spendbrake/bin/pip install --no-cache-dir "/source[sidecar,ui,postgres,redis]"

FROM base
# A new volume takes its owner from the folder that it is mounted on.
RUN groupadd --gid 10001 spendbrake \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /data spendbrake \
    && install -d -o 10001 -g 10001 /data
COPY --from=build /opt/spendbrake /opt/spendbrake
ENV PATH=/opt/spendbrake/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    SPENDBRAKE_SIDECAR_HOST=0.0.0.0 \
    SPENDBRAKE_SIDECAR_DATA=/data
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 4318
CMD ["spendbrake", "serve"]
