# From the repository's root: docker build -f deploy/Dockerfile -t turnout .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY proxy proxy
RUN python -m venv /opt/turnout \
 && /opt/turnout/bin/pip install --no-cache-dir -c constraints.txt '.[tokenizers,cluster,tracing]'

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home turnout && install -d -m 1777 /state
COPY --from=build /opt/turnout /opt/turnout
ENV PATH=/opt/turnout/bin:$PATH XDG_STATE_HOME=/state HF_HOME=/state/huggingface
# Mount the folder that holds routes.yaml. A file mounted alone hides an editor's saves.
WORKDIR /config
USER 10001
EXPOSE 4000
HEALTHCHECK --interval=15s --timeout=5s \
  CMD ["python", "-c", "import socket; socket.create_connection(('127.0.0.1', 4000))"]
ENTRYPOINT ["turnout"]
CMD ["serve", "-c", "routes.yaml", "--listen", "0.0.0.0:4000"]
