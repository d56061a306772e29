# An image that holds hangwatch and a Python of its own, for the init container to copy from.
# Build it at the top of the repository, and push it to where your cluster can pull it:
#   docker build -f launcher/kubernetes/Dockerfile -t hangwatch .
FROM mambaorg/micromamba:2
USER root
COPY . /src
RUN micromamba create -y -p /opt/hangwatch -c conda-forge python=3.12 pip \
    && /opt/hangwatch/bin/python -m pip install /src
USER 65534
