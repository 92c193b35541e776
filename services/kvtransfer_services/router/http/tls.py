"""TLS contexts for HTTP, as a server and as a client."""

import ssl
from os.path import expanduser

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Trust


def server_context(cert: str, key: str, authority: str | None) -> ssl.SSLContext:
    """Load the router's certificate. With an authority, clients need one that it has signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        problem = (
            f"--ssl-certfile {cert} and --ssl-keyfile {key} must be a PEM certificate and its key, "
            "without a passphrase"
        )
        context.load_cert_chain(expanduser(cert), expanduser(key), "")
        if authority:
            problem = f"--ssl-ca-certs {authority} must hold a PEM certificate"
            context.load_verify_locations(expanduser(authority))
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise ConfigError(f"{problem}: {error.strerror}") from None
    return context


def client_context(trust: Trust) -> ssl.SSLContext:
    """Trust the cluster's authority if it has one, and otherwise the system's."""
    context = ssl.create_default_context(cafile=trust.tls_ca and expanduser(trust.tls_ca))
    if trust.tls_cert and trust.tls_key:
        context.load_cert_chain(expanduser(trust.tls_cert), expanduser(trust.tls_key))
    return context


def pinned_context(cert: str) -> ssl.SSLContext:
    """Trust exactly this certificate, whatever host it names. For a router that we started."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(expanduser(cert))
    except OSError as error:
        raise ConfigError(
            f"--ssl-certfile {cert} is no PEM certificate: {error.strerror}"
        ) from None
    return context
