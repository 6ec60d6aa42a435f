#pragma once

// Helpers that speak the wire protocol to an endpoint directly, over loopback.

#include <gtest/gtest.h>
#include <poll.h>

#include <optional>
#include <string>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/os/socket.h"
#include "engine/os/system.h"
#include "engine/transport/framed_stream.h"
#include "engine/wire/calls.h"
#include "engine/wire/data_frames.h"
#include "engine/wire/handshake.h"

namespace crossdock::testing {

inline void await(const os::Fd& socket, short events) {
  pollfd watched{socket.get(), events, 0};
  if (poll(&watched, 1, 20'000) != 1) throw std::logic_error("the owner neither replied nor hung up");
}

inline void send_all(const os::Fd& socket, std::string bytes) {
  while (!bytes.empty()) {
    await(socket, POLLOUT);
    const iovec rest{bytes.data(), bytes.size()};
    bytes.erase(0, os::send(socket, {&rest, 1}));
  }
}

inline std::string receive_all(const os::Fd& socket, std::size_t size) {
  std::string bytes(size, '\0');
  for (std::size_t got = 0; got < size;) {
    await(socket, POLLIN);
    const iovec buffer{bytes.data() + got, size - got};
    got += os::receive(socket, {&buffer, 1});
  }
  return bytes;
}

/// A holder that builds its own frames, and so can send what the engine never would. Its methods throw os::SystemError
/// once the owner has closed the connection.
class RawPeer {
 public:
  explicit RawPeer(const Ticket& ticket)
      : address_(os::Address::parse(ticket.owner_address, false)), control_(address_.dial()) {
    const EndpointInfo info{"raw", "127.0.0.1:1", "", {"tcp"}, os::random<Key>()};
    send_all(control_.socket(),
             preamble() + frame(FrameKind::hello, Hello{self_, ticket.owner, {}, {ticket.credential}, info}.encode()));
    Frame welcome = next_frame();
    if (welcome.kind != FrameKind::welcome) throw read_error(welcome.body, welcome.body.get<Fault>());
    pairing_ = EndpointInfo::read(welcome.body).key;
  }

  void send_call(std::uint64_t number, CallKind kind, std::string_view body, std::uint64_t floor = 0) {
    send_all(control_.socket(), frame(FrameKind::call, Writer().put(number).put(floor).put(kind).raw(body).bytes()));
  }

  /// Returns the reply's body, or throws its error.
  std::string call(std::uint64_t number, CallKind kind, std::string_view body) {
    send_call(number, kind, body);
    Frame reply = next_frame();
    EXPECT_EQ(reply.body.get<std::uint64_t>(), number);
    if (const auto fault = reply.body.get<Fault>(); fault != Fault{}) throw read_error(reply.body, fault);
    return std::string(reply.body.rest());
  }

  os::Fd connection(std::uint64_t epoch = 1, std::optional<Key> key = {}) const {
    os::Fd socket = address_.dial();
    send_all(socket, preamble() + frame(FrameKind::connection_hello,
                                        ConnectionHello{self_, key.value_or(pairing_), epoch, false, "tcp"}.encode()));
    return socket;
  }

  Frame next_frame() {
    for (;; await(control_.socket(), POLLIN)) {
      if (std::optional<Frame> whole = control_.receive(1 << 20, false)) return std::move(*whole);
    }
  }

 private:
  Incarnation self_ = os::random<Incarnation>();
  os::Address address_;
  FramedStream control_;
  Key pairing_;
};

/// Appends a ticket's checksum, so that any bytes reach the parser behind it.
inline std::string with_ticket_checksum(std::string_view body) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : body) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return Writer().raw(body).put(hash).take();
}

/// Encodes a request for one pattern. Every byte of a write's data is 0xEE.
inline std::string request(Action action, const Credential& credential, const Pattern& pattern) {
  const std::string patterns = Writer().pattern(pattern).take();
  const SliceRequest header{static_cast<std::uint16_t>(action), 1, static_cast<std::uint32_t>(patterns.size()),
                            credential, pattern.nbytes()};
  return encoded(header) + patterns + std::string(action == Action::write ? pattern.nbytes() : 0, '\xEE');
}

/// Sends the bytes, and returns the header of the next reply. Progress reports are skipped.
inline SliceReply round_trip(const os::Fd& connection, const std::string& bytes) {
  send_all(connection, bytes);
  SliceReply reply{SliceStatus::receiving};
  while (reply.status == SliceStatus::receiving)
    reply = Reader(receive_all(connection, sizeof reply)).get<SliceReply>();
  return reply;
}

}  // namespace crossdock::testing
