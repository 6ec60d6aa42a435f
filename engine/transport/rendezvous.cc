#include "engine/transport/rendezvous.h"

#include <sys/epoll.h>

#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxCardBytes = 64 << 10;

}  // namespace

Rendezvous::Rendezvous(os::Fd socket, const std::string& greeting) : channel_(std::move(socket)) {
  channel_.queue(greeting + preamble());
}

void Rendezvous::send(std::string_view card) {
  channel_.queue(frame(FrameKind::setup, card));
  channel_.flush();
}

void Rendezvous::refuse(const Error& error) {
  Writer out;
  write_error(out, error);
  channel_.queue(frame(FrameKind::refusal, out.bytes()));
  try {
    channel_.flush();
  } catch (const os::SystemError& gone) {
    log(LogLevel::debug, gone.what());
  }
}

std::optional<std::string> Rendezvous::receive() {
  channel_.flush();
  std::optional<Frame> received = channel_.receive(kMaxCardBytes, true);
  if (!received) return {};
  if (received->kind == FrameKind::setup) return std::string(received->body.rest());
  if (received->kind != FrameKind::refusal) throw Malformed("expected a card");
  const Error error = read_error(received->body, received->body.get<Fault>());
  received->body.finish();
  throw Error(error.fault(), fmt::format("the peer: {}", error.what()));
}

std::uint32_t Rendezvous::events() const { return channel_.backlog() > 0 ? EPOLLIN | EPOLLOUT : EPOLLIN; }

}  // namespace crossdock
