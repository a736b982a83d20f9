# One image for every Python service, since Ray needs the same Python and packages on each node.
FROM python:3.11.13-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home --home-dir /var/mera mera

COPY . /tmp/source
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt '/tmp/source[stack]' && rm -rf /tmp/source

# Pretrained encoders and students are downloaded to the service's volume, so they outlast its container.
ENV HF_HOME=/var/mera/.cache/huggingface

USER 1000:1000
WORKDIR /var/mera
