# From the repository's root: docker build -f jobs/kubernetes/Dockerfile -t featcache:0.1.0 .
FROM python:3.11-slim

ARG EXTRAS=s3,gcs
COPY pyproject.toml README.md LICENSE /src/
COPY featcache /src/featcache
RUN pip install --no-cache-dir "/src[$EXTRAS]"

# Your own job files go here, to be named as FILE.py:NAME.
WORKDIR /jobs
COPY jobs/*.py /jobs/

USER 1000:1000
ENTRYPOINT ["featcache"]
