"""One shared key, from which both sides' CURVE key pairs are derived."""

import hmac

import zmq
from zmq.utils import z85

import crossdock
from crossdock.directory._key_file import secret_of


class CurveKeys:
    def __init__(self, key: str) -> None:
        secret = secret_of(key)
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
        """Returns the socket on which ZeroMQ asks whom to admit. While there is none, it admits everyone."""
        gate: zmq.Socket[bytes] = socket.context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        socket.zap_domain = b"crossdock"
        socket.curve_server = True
        socket.curve_secretkey = self._server
        return gate

    def judge(self, gate: "zmq.Socket[bytes]") -> None:
        """Answers one question of ZeroMQ's authentication protocol, ZAP."""
        version, question, _domain, _address, _identity, mechanism, *credentials = gate.recv_multipart()
        known = mechanism == b"CURVE" and hmac.compare_digest(z85.encode(credentials[0]), self._client_public)
        gate.send_multipart([version, question, b"200" if known else b"400", b"", b"", b""])
