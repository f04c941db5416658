"""The listening socket and its TLS settings, both checked before the model loads."""

import contextlib
import errno
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import InputError, TonnageError
from tonnage.core.sizes import KIB

# The kernel would otherwise queue megabytes for each client that stops reading, and charge them to our cgroup.
UNSENT_KERNEL_BYTES = 32 * KIB


@contextlib.contextmanager
def listen(server_args: ServerArgs) -> Iterator[socket.socket]:
    """Clients that connect during the load wait in the backlog. Only listening keeps another server off the port."""
    try:
        listener = _listen_unix(server_args.uds) if server_args.uds else _listen_tcp(server_args.host, server_args.port)
    except (OSError, UnicodeError) as error:
        if server_args.uds:
            place, flag = server_args.uds, "--uds"
        else:
            busy = isinstance(error, PermissionError) or (
                isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            )
            place, flag = f"{server_args.host}:{server_args.port}", "--port" if busy else "--host"
        raise TonnageError(f"cannot listen on {place} ({_reason(error)}): choose another {flag}") from None
    try:
        with listener:
            yield listener
    finally:
        if server_args.uds:
            Path(server_args.uds).unlink(missing_ok=True)


def address(listener: socket.socket, server_args: ServerArgs) -> str:
    if server_args.uds:
        return f"unix:{server_args.uds}"
    host, port = listener.getsockname()[:2]
    return f"{'https' if server_args.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def tls_context(server_args: ServerArgs) -> ssl.SSLContext | None:
    if server_args.ssl_certfile is None:
        return None
    files = {
        "certfile": server_args.ssl_certfile,
        "keyfile": server_args.ssl_keyfile,
        "ca-certs": server_args.ssl_ca_certs,
    }
    for name, path in files.items():
        if path is not None and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise InputError(f"--ssl-{name} {path} is not a readable file")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(server_args.ssl_cert_reqs)
    try:
        wanted = "--ssl-certfile and --ssl-keyfile must be a PEM certificate and its unencrypted key"
        context.load_cert_chain(server_args.ssl_certfile, server_args.ssl_keyfile, password="")
        if server_args.ssl_ca_certs:
            wanted = "--ssl-ca-certs must hold PEM certificates"
            context.load_verify_locations(server_args.ssl_ca_certs)
        if server_args.ssl_ciphers:
            wanted = "--ssl-ciphers must name ciphers that `openssl ciphers` lists"
            context.set_ciphers(server_args.ssl_ciphers)
    except ssl.SSLError as error:
        raise InputError(f"{wanted} ({error})") from None
    return context


def _listen_tcp(host: str, port: int) -> socket.socket:
    family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(place, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # accepted sockets inherit both options
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_KERNEL_BYTES)
    return listener


def _listen_unix(path: str) -> socket.socket:
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(path) == errno.ECONNREFUSED:  # left by a server that was killed
                os.unlink(path)
    return socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return str(error)
