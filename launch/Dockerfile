# The image for JobSet profiles. It holds the dependencies; each launch brings the code, so an edit needs no rebuild.
# From the checkout's root: docker build -f launch/Dockerfile -t IMAGE .
FROM python:3.14-slim
WORKDIR /source
COPY README.md setup.cfg pyproject.toml pins.txt ./
COPY scaling scaling
COPY experiments experiments
COPY launch launch
RUN pip install --no-cache-dir --constraint pins.txt ".[tpu,gcs]"
WORKDIR /job
