"""The files that `tls` names."""

import ssl

from proxy.config.problems import ConfigError, Problem
from proxy.config.schema import Config
from proxy.config.values import file_path


def tls_context(config: Config, source: str) -> ssl.SSLContext | None:
    if config.tls is None:
        return None
    cert, key = map(file_path, (config.tls.cert, config.tls.key or config.tls.cert))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        for path in (cert, key):
            path.read_bytes()  # The library's own error would not say which file is missing.
        # The empty password keeps the library from prompting for one.
        context.load_cert_chain(cert, key, password="")
        return context
    except ssl.SSLError:
        problem = "give a PEM certificate and its own key, with no passphrase"
        raise ConfigError(source, [Problem(problem, ("tls",))]) from None
    except OSError as error:
        problem = f"{error.filename} cannot be read: {error.strerror}"
        raise ConfigError(source, [Problem(problem, ("tls",))]) from error
