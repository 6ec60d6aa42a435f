#include "engine/control/listener.h"

#include <sys/epoll.h>

#include <algorithm>

#include "engine/os/interfaces.h"

namespace crossdock {
namespace {

// Few enough that each new connection gets a step before a flood of later ones can push it out.
constexpr int kAcceptsPerStep = 16;

}  // namespace

/// An accepted connection from a caller who has proved nothing yet.
class Listener::Handshake final : public os::Task {
 public:
  Handshake(Listener& listener, os::Fd socket, bool local)
      : Task(listener.context_.endpoint.context().loop),
        listener_(listener),
        endpoint_(listener.context_.endpoint),
        stream_(std::move(socket)),
        local_(local) {}

  /// The task closes the socket at its next step.
  void dismiss() {
    dismissed_ = true;
    wake();
  }

 private:
  os::Next step() override {
    try {
      // It reads no byte past the first frame, because the rest may be for a data connection.
      std::optional<Frame> received = dismissed_ ? std::nullopt : stream_.receive(kMaxHandshakeBytes, true);
      if (received) {
        on_first_frame(*received);
      } else if (!dismissed_ && Clock::now() < deadline_) {
        return {.fd = stream_.socket().get(), .events = EPOLLIN, .until = deadline_};
      }
    } catch (const std::exception& error) {
      on_failure(error);
    }
    listener_.remove(*this);
    return os::Next::finished();
  }

  void on_first_frame(Frame& received) {
    switch (received.kind) {
      case FrameKind::hello:
        return on_hello(Hello::read(received.body), received);
      case FrameKind::connection_hello:
        return on_connection_hello(ConnectionHello::read(received.body), received);
      case FrameKind::ping:
        check_ping(received, endpoint_.incarnation());
        stream_.queue(preamble() + frame(FrameKind::pong, {}));
        return stream_.flush();
      default:
        throw Malformed("expected a hello");
    }
  }

  void on_connection_hello(const ConnectionHello& hello, const Frame& received) {
    const std::shared_ptr<Pairing> pairing = listener_.peers_.find(hello.from);
    if (!pairing) return;
    const std::scoped_lock lock(pairing->peer().mutex());
    pairing->accept_data_connection(hello, stream_.release(), received.descriptors);
  }

  void on_hello(const Hello& hello, const Frame& received) {
    std::shared_ptr<Pairing> pairing = listener_.peers_.find(hello.from);
    SessionInfo info;
    try {
      authenticate(hello, pairing.get());
      listener_.context_.limit.require_room();
      info = SessionInfo::from_handshake(hello.endpoint, hello.from, local_, stream_.socket(), received);
      pairing = listener_.peers_.find_or_make(hello.from, hello.endpoint.name, hello.endpoint.address);
      Writer welcome;
      endpoint_.info(pairing->our_key()).write(welcome);
      queue_greeting(stream_, endpoint_, local_, FrameKind::welcome, welcome.bytes());
    } catch (const Error& error) {
      refuse(error);
      throw;
    }
    const std::scoped_lock lock(pairing->peer().mutex());
    pairing->accept_session(std::move(stream_), std::move(info), hello.endpoint.key);
  }

  void authenticate(const Hello& hello, const Pairing* known) const {
    if (hello.to != endpoint_.incarnation()) {
      throw Error(Fault::access_denied, "the ticket is from before a restart; ask the new process for a new one");
    }
    if (known && known->our_key() == hello.pairing) return;
    if (hello.tickets.empty()) {
      throw Error(Fault::access_denied, "it doesn't know this endpoint; open a valid ticket of its own first");
    }
    if (std::ranges::none_of(hello.tickets, std::cref(listener_.is_valid_))) throw revoked_ticket();
  }

  void refuse(const Error& error) {
    if (std::exchange(refused_, true) || !stream_.socket()) return;
    Writer out;
    write_error(out, error);
    send_last(preamble() + frame(FrameKind::refusal, out.bytes()));
  }

  void send_last(std::string bytes) {
    try {
      stream_.queue(std::move(bytes));
      stream_.flush();
    } catch (const Error& unsent) {
      log(LogLevel::debug, unsent.what());
    }
  }

  void on_failure(const std::exception& error) {
    if (ConnectionLimit::is_shortage(error)) {
      listener_.context_.limit.warn_of_shortage(error);
      refuse(as_error(error));
    }
    const bool wrong_version = dynamic_cast<const WrongVersion*>(&error) != nullptr;
    log(wrong_version ? LogLevel::warning : LogLevel::debug, fmt::format("refused a connection: {}", error.what()));
    if (wrong_version) send_last(preamble());  // From this the caller learns which version is spoken here.
    stream_.skip_input();
  }

  Listener& listener_;
  const LocalEndpoint& endpoint_;
  FramedStream stream_;
  const bool local_;
  const Instant deadline_ = handshake_deadline(endpoint_.settings(), Clock::now());
  bool dismissed_ = false;
  bool refused_ = false;
};

void Listener::listen() {
  LocalEndpoint& endpoint = context_.endpoint;
  const std::string& where = endpoint.settings().listen;
  os::Fd socket = os::Address::parse(where.empty() ? os::default_host() : where, true).listen();
  os::Address address = os::Address::of(socket);
  if (address.is_wildcard()) {
    address = os::Address::parse(fmt::format("[{}]:{}", os::default_host(!address.is_ipv6()), address.port()), false);
  }
  endpoint.set_address(address.text());
  if (endpoint.backends().use_local_sockets()) start_accepting(local_address_of(endpoint.incarnation()).listen(), true);
  start_accepting(std::move(socket), false);
}

void Listener::start_accepting(os::Fd socket, bool local) {
  const auto owned = std::make_shared<os::Fd>(std::move(socket));
  std::make_shared<os::FunctionTask>(context_.endpoint.context().loop, [this, owned, local] {
    return accept_waiting(*owned, local);
  })->wake();
}

os::Next Listener::accept_waiting(const os::Fd& socket, bool local) {
  for (int count = 0; count < kAcceptsPerStep; ++count) {
    os::Fd accepted;
    try {
      accepted = os::accept(socket);
    } catch (const os::SystemError& error) {
      // The kernel looks for a descriptor before it looks for a connection, so perhaps none is waiting.
      if (count > 0) return {.fd = socket.get(), .events = EPOLLIN};
      // The process is out of descriptors, and an unfinished handshake's is the one to give up.
      const bool freed = !handshakes_.empty();
      if (freed) remove(*handshakes_.front());
      context_.limit.warn_of_shortage(error);
      return os::Next::at(Clock::now() + (freed ? 1ms : 1s));
    }
    if (!accepted) return {.fd = socket.get(), .events = EPOLLIN};
    if (handshakes_.size() == limits::kHandshakes) remove(*handshakes_.front());
    handshakes_.emplace_back(std::make_shared<Handshake>(*this, std::move(accepted), local))->wake();
    handshake_count_ = handshakes_.size();
  }
  return os::Next::again();
}

void Listener::remove(Handshake& handshake) {
  handshake.dismiss();
  std::erase_if(handshakes_, [&](const auto& other) { return other.get() == &handshake; });
  handshake_count_ = handshakes_.size();
}

void Listener::clear() {
  handshakes_.clear();
  handshake_count_ = 0;
}

}  // namespace crossdock
