#include "engine/control/listener.h"

#include <sys/epoll.h>

#include <algorithm>

#include "engine/os/interfaces.h"

namespace crossdock {
namespace {

// Few enough that each new connection gets a step before a flood of later ones can push it out.
constexpr int kAcceptsPerStep = 16;
// A caller that has proved a key, and has not finished its handshake after this long, is frozen or a replay.
constexpr Duration kOverdueHandshake = 1s;

}  // namespace

/// An accepted connection, until its caller has been authenticated.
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

  const Instant began = Clock::now();
  Key promoted_for;  ///< The nonce of its hello.

 private:
  os::Next step() override {
    try {
      if (!dismissed_ && !advance() && Clock::now() < deadline_) {
        os::Next next = stream_.await();
        next.until = deadline_;
        return next;
      }
    } catch (const std::exception& error) {
      on_failure(error);
    }
    listener_.remove(*this);
    return os::Next::finished();
  }

  /// Returns whether the handshake is over. It reads no byte past its own frames, because others take the socket over.
  bool advance() {
    if (!stream_.encrypted()) {
      std::optional<Frame> first = stream_.receive(kMaxHandshakeBytes, true);
      if (!first) return false;
      on_first_frame(*first);
      if (!stream_.encrypted()) return true;
    }
    if (connection_hello_) return finish_connection(*connection_hello_);
    std::optional<Frame> introduction = stream_.receive(kMaxHandshakeBytes, true);
    if (introduction) on_introduction(*introduction);
    return introduction.has_value();
  }

  void on_first_frame(Frame& received) {
    switch (received.kind) {
      case FrameKind::hello:
        return on_hello(Hello::read(received.body));
      case FrameKind::connection_hello:
        descriptors_ = std::move(received.descriptors);
        return on_connection_hello(ConnectionHello::read(received.body));
      case FrameKind::ping:
        check_ping(received, endpoint_.incarnation());
        return send_last(preamble() + frame(FrameKind::pong, {}));
      default:
        throw Malformed("expected a hello");
    }
  }

  void on_connection_hello(ConnectionHello hello) {
    pairing_ = listener_.peers_.find(hello.from);
    if (!pairing_ || hello.proof != hello.key_for(Purpose::hello, pairing_->our_key())) return;
    listener_.promote(*this, hello.nonce);
    stream_.start_tls(TlsRole::server, hello.key_for(Purpose::tls, pairing_->our_key()));
    connection_hello_ = std::move(hello);
  }

  bool finish_connection(const ConnectionHello& hello) {
    if (!stream_.finish_handshake()) return false;
    listener_.remove(*this);
    const std::scoped_lock lock(pairing_->peer().mutex());
    handed_over_ = true;
    pairing_->accept_connection(hello, std::move(stream_), descriptors_);
    return true;
  }

  void on_hello(const Hello& hello) {
    from_ = incarnation_of(hello.from);
    pairing_ = listener_.peers_.find(from_);
    try {
      const auto [position, secret] = pick_secret(hello);
      listener_.promote(*this, hello.nonce);
      const Key key = hello.tls_key(secret, endpoint_.identity(), hello.from);
      stream_.queue(preamble() +
                    frame(FrameKind::proceed, Proceed{endpoint_.identity().public_key(), position}.encode()));
      stream_.start_tls(TlsRole::server, key);
    } catch (const Error& error) {
      refuse(error);
      throw;
    }
  }

  /// Returns the first secret that the hello proves, and its position as Proceed counts it.
  std::pair<std::uint32_t, Key> pick_secret(const Hello& hello) const {
    if (hello.to != endpoint_.incarnation()) {
      throw Error(Fault::access_denied, "the ticket is from before a restart; ask the new process for a new one");
    }
    if (pairing_ && hello.pairing_proof == hello.proof_of(pairing_->our_key())) return {0, pairing_->our_key()};
    if (hello.tickets.empty()) {
      throw Error(Fault::access_denied, "it doesn't know this endpoint; open a valid ticket of its own first");
    }
    TicketProver prover = hello.prover();
    for (std::uint32_t index = 0; index < hello.tickets.size(); ++index) {
      if (const std::optional<Key> key = listener_.key_of_(hello.tickets[index], prover)) return {index + 1, *key};
    }
    throw endpoint_.ticket_refusal();
  }

  void on_introduction(Frame& received) {
    if (received.kind != FrameKind::introduction) throw Malformed("expected an introduction");
    const EndpointInfo theirs = EndpointInfo::read(received.body);
    SessionInfo info;
    try {
      info = SessionInfo::from_handshake(endpoint_.settings(), theirs, from_, local_, stream_.socket(), received);
      pairing_ = listener_.peers_.find_or_make(from_, theirs.name, theirs.addresses);
      queue_endpoint_info(stream_, FrameKind::welcome, endpoint_, pairing_->our_key(), local_);
    } catch (const Error& error) {
      refuse(error);
      throw;
    }
    listener_.remove(*this);
    const std::scoped_lock lock(pairing_->peer().mutex());
    handed_over_ = true;
    pairing_->accept_session(std::move(stream_), std::move(info), theirs.key);
  }

  void refuse(const Error& error) {
    if (std::exchange(refused_, true) || handed_over_) return;
    Writer out;
    write_error(out, error);
    send_last((stream_.encrypted() ? "" : preamble()) + frame(FrameKind::refusal, out.bytes()));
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
    if (!handed_over_) stream_.skip_input();
  }

  Listener& listener_;
  const LocalEndpoint& endpoint_;
  FramedStream stream_;
  const bool local_;
  const Instant deadline_ = handshake_deadline(endpoint_.settings(), began);
  bool dismissed_ = false;
  bool refused_ = false;
  bool handed_over_ = false;

  // What the first frame has said.
  std::shared_ptr<Pairing> pairing_;
  Incarnation from_{};
  std::optional<ConnectionHello> connection_hello_;
  std::vector<os::Fd> descriptors_;
};

void Listener::listen() {
  LocalEndpoint& endpoint = context_.endpoint;
  std::vector<os::Fd> sockets;
  std::vector<os::Address> addresses;
  for (const os::Address& wanted : endpoint.settings().listen_addresses) {
    os::Address& address = addresses.emplace_back(os::Address::of(sockets.emplace_back(wanted.listen())));
    if (!address.is_wildcard()) continue;
    address = os::Address::parse(fmt::format("[{}]:{}", os::default_host(!address.is_ipv6()), address.port()), false);
  }
  endpoint.set_addresses(addresses);
  if (endpoint.backends().use_local_sockets()) start_accepting(local_address_of(endpoint.incarnation()).listen(), true);
  for (os::Fd& socket : sockets) start_accepting(std::move(socket), false);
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
      Handshake* const freed = most_dispensable();
      if (freed) remove(*freed);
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

Listener::Handshake* Listener::most_dispensable() const {
  if (!handshakes_.empty()) return handshakes_.front().get();
  const auto overdue = std::ranges::find_if(promoted_, [cutoff = Clock::now() - kOverdueHandshake](const auto& entry) {
    return entry.second->began < cutoff;
  });
  return overdue == promoted_.end() ? nullptr : overdue->second.get();
}

void Listener::promote(Handshake& handshake, const Key& nonce) {
  context_.limit.require_room();
  if (!promoted_.emplace(nonce.words, std::static_pointer_cast<Handshake>(handshake.shared_from_this())).second) return;
  handshake.promoted_for = nonce;
  context_.limit.add();
  std::erase_if(handshakes_, [&](const auto& other) { return other.get() == &handshake; });
  handshake_count_ = handshakes_.size();
}

void Listener::remove(Handshake& handshake) {
  handshake.dismiss();
  if (const auto found = promoted_.find(handshake.promoted_for.words);
      found != promoted_.end() && found->second.get() == &handshake) {
    promoted_.erase(found);
    return context_.limit.remove();
  }
  std::erase_if(handshakes_, [&](const auto& other) { return other.get() == &handshake; });
  handshake_count_ = handshakes_.size();
}

void Listener::clear() {
  context_.limit.remove(promoted_.size());
  promoted_.clear();
  handshakes_.clear();
  handshake_count_ = 0;
}

}  // namespace crossdock
