"""Encryption and authentication by ZeroMQ's CURVE. Both sides' key pairs derive from one shared key."""

import hmac

import zmq
from zmq.utils import z85

import crossdock
from crossdock.directory._key_file import parse_key


class CurveKeys:
    def __init__(self, key: str) -> None:
        secret = parse_key(key)
        if not zmq.has("curve"):
            raise crossdock.Error("this pyzmq lacks CURVE, which the directory needs; install its wheel")
        self._server: bytes = z85.encode(hmac.digest(secret, b"crossdock directory server", "sha256"))
        self._client: bytes = z85.encode(hmac.digest(secret, b"crossdock directory client", "sha256"))
        self._server_public = zmq.curve_public(self._server)
        self._client_public = zmq.curve_public(self._client)

    def secure_client(self, socket: "zmq.Socket[bytes]") -> None:
        socket.curve_serverkey = self._server_public
        socket.curve_publickey = self._client_public
        socket.curve_secretkey = self._client

    def secure_server(self, socket: "zmq.Socket[bytes]") -> "zmq.Socket[bytes]":
        """Returns the socket on which ZeroMQ asks whether to admit a client, by its ZAP protocol.

        Keep that socket open: without one, ZeroMQ admits every client.
        """
        zap: zmq.Socket[bytes] = socket.context.socket(zmq.REP)
        zap.bind("inproc://zeromq.zap.01")
        socket.zap_domain = b"crossdock"
        socket.curve_server = True
        socket.curve_secretkey = self._server
        return zap

    def authenticate(self, zap: "zmq.Socket[bytes]") -> None:
        """Answers one ZAP request. Only the client public key that the shared key gives is admitted."""
        version, request_id, _domain, _address, _identity, mechanism, *credentials = zap.recv_multipart()
        known = mechanism == b"CURVE" and hmac.compare_digest(z85.encode(credentials[0]), self._client_public)
        zap.send_multipart([version, request_id, b"200" if known else b"400", b"", b"", b""])
