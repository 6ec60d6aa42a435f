#pragma once

// Helpers that speak the wire protocol to an endpoint directly, over loopback.

#include <gtest/gtest.h>
#include <poll.h>
#include <unistd.h>

#include <optional>
#include <string>
#include <vector>

#include "crossdock/endpoint.h"
#include "engine/control/dialler_handshake.h"
#include "engine/os/socket.h"
#include "engine/os/system.h"
#include "engine/transport/framed_stream.h"
#include "engine/wire/calls.h"
#include "engine/wire/data_frames.h"
#include "engine/wire/handshake.h"

namespace crossdock::testing {

inline void await(const os::Next& next) {
  pollfd watched{next.fd, static_cast<short>(next.events), 0};
  // libFuzzer's timer interrupts a run that lasts half a minute.
  if (next.fd >= 0 && TEMP_FAILURE_RETRY(poll(&watched, 1, 20'000)) != 1)
    throw std::logic_error("the owner neither replied nor hung up");
}

inline void send_all(Stream& stream, std::string bytes) {
  for (;; await(stream.await(true, false))) {
    const iovec rest{bytes.data(), bytes.size()};
    bytes.erase(0, stream.send({&rest, 1}));
    if (bytes.empty() && stream.flush() == 0) return;
  }
}

inline std::string receive_all(Stream& stream, std::size_t size) {
  std::string bytes(size, '\0');
  for (std::size_t got = 0; got < size;) {
    await(stream.await(false, true));
    const iovec buffer{bytes.data() + got, size - got};
    got += stream.receive({&buffer, 1});
  }
  return bytes;
}

inline Frame next_frame(FramedStream& stream) {
  for (;; await(stream.await())) {
    stream.flush();
    if (std::optional<Frame> whole = stream.receive(1 << 20, true)) return std::move(*whole);
  }
}

/// Sends a hello that proves the ticket, and starts TLS. Throws the owner's refusal.
inline FramedStream dial_with(const Ticket& ticket, const Identity& identity) {
  FramedStream stream(os::Address::parse(ticket.owner_addresses, false).dial());
  const DiallerHandshake handshake(identity, ticket.owner, {}, {ticket.credential});
  stream.queue(handshake.greeting());
  Frame reply = next_frame(stream);
  if (reply.kind == FrameKind::refusal) throw read_error(reply.body, reply.body.get<Fault>());
  handshake.start_tls(reply, stream);
  return stream;
}

/// An encrypted data connection.
struct RawConnection {
  int socket;
  std::unique_ptr<Stream> stream;
};

/// A holder that builds its own frames, and so can send what the engine never would. Its methods throw an Error once
/// the owner has closed the connection.
class RawPeer {
 public:
  explicit RawPeer(const Ticket& ticket)
      : address_(os::Address::parse(ticket.owner_addresses, false)), control_(dial_with(ticket, identity_)) {
    control_.queue(
        frame(FrameKind::introduction, EndpointInfo{"raw", "127.0.0.1:1", "", {"tcp"}, os::random<Key>()}.encode()));
    Frame welcome = next_frame();
    if (welcome.kind != FrameKind::welcome) throw read_error(welcome.body, welcome.body.get<Fault>());
    pairing_ = EndpointInfo::read(welcome.body).key;
  }

  const Identity& identity() const { return identity_; }
  /// What stands for the ticket in a call.
  TicketProof proof(const Credential& ticket) const {
    return TicketProver::for_calls_of(identity_.incarnation()).prove(ticket);
  }
  /// What stands for the ticket on the connections of that epoch, which all have the same nonce.
  TicketProof handle(const Credential& ticket, std::uint64_t epoch = 1) const {
    return hello(epoch).handles(pairing_).prove(ticket);
  }

  void send_call(std::uint64_t number, CallKind kind, std::string_view body, std::uint64_t floor = 0) {
    control_.queue(frame(FrameKind::call, Writer().put(number).put(floor).put(kind).raw(body).bytes()));
    control_.flush();
  }

  /// Returns the reply's body, or throws its error.
  std::string call(std::uint64_t number, CallKind kind, std::string_view body) {
    send_call(number, kind, body);
    Frame reply = next_frame();
    EXPECT_EQ(reply.body.get<std::uint64_t>(), number);
    if (const auto fault = reply.body.get<Fault>(); fault != Fault{}) throw read_error(reply.body, fault);
    return std::string(reply.body.rest());
  }

  ConnectionHello hello(std::uint64_t epoch = 1) const {
    ConnectionHello made{identity_.incarnation(), {}, epoch, ConnectionKind::bulk, "tcp"};
    made.proof = made.key_for(Purpose::hello, pairing_);
    return made;
  }

  /// `key` replaces the pairing key in TLS, but not in the hello.
  RawConnection connection(std::uint64_t epoch = 1, std::optional<Key> key = {}) const {
    FramedStream stream(address_.dial());
    stream.queue(preamble() + frame(FrameKind::connection_hello, hello(epoch).encode()));
    stream.start_tls(TlsRole::client, hello(epoch).key_for(Purpose::tls, key.value_or(pairing_)));
    return {stream.socket().get(), stream.release()};
  }

  Frame next_frame() { return testing::next_frame(control_); }

 private:
  Identity identity_;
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
inline std::string request(Action action, const TicketProof& handle, const Pattern& pattern) {
  const std::string patterns = Writer().pattern(pattern).take();
  const SliceRequest header{static_cast<std::uint16_t>(action), 1, static_cast<std::uint32_t>(patterns.size()), handle,
                            static_cast<std::uint32_t>(pattern.nbytes())};
  return encoded(header) + patterns + std::string(action == Action::write ? pattern.nbytes() : 0, '\xEE');
}

/// Encodes a request with a `frame_bytes` that is not 0. For a write, the frame must follow.
inline std::string request_with_frame(Action action, const TicketProof& handle, const Pattern& pattern,
                                      std::size_t frame_bytes) {
  const std::string patterns = Writer().pattern(pattern).take();
  return encoded(SliceRequest{static_cast<std::uint16_t>(action), 1, static_cast<std::uint32_t>(patterns.size()),
                              handle, static_cast<std::uint32_t>(pattern.nbytes()),
                              static_cast<std::uint32_t>(frame_bytes)}) +
         patterns;
}

/// Sends the bytes, and returns the header of the next reply. Progress reports are skipped.
inline SliceReply round_trip(const RawConnection& connection, const std::string& bytes) {
  send_all(*connection.stream, bytes);
  SliceReply reply{SliceStatus::receiving};
  while (reply.status == SliceStatus::receiving)
    reply = Reader(receive_all(*connection.stream, sizeof reply)).get<SliceReply>();
  return reply;
}

}  // namespace crossdock::testing
