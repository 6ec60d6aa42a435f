#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "engine/control/ticker.h"
#include "engine/memory/control_page.h"
#include "engine/transport/backend_list.h"
#include "engine/wire/handshake.h"

namespace crossdock {

/// This endpoint's identity, threads and backends. Each member is constant or thread-safe, so none needs a lock.
class LocalEndpoint {
 public:
  /// Resolves the settings, and starts the threads and the backends.
  explicit LocalEndpoint(const EndpointOptions& options);
  ~LocalEndpoint() { stop(); }

  const Settings& settings() const { return settings_; }
  Incarnation incarnation() const { return incarnation_; }
  const Identity& identity() const { return identity_; }
  const std::string& name() const { return name_; }
  const BackendContext& context() const { return context_; }
  const BackendList& backends() const { return backends_; }
  const std::shared_ptr<ControlPage>& page() const { return page_; }
  Ticker& ticker() { return ticker_; }

  /// The addresses to give to peers, with commas between them, and the first of those. They are set once, before the
  /// endpoint has issued or opened any ticket.
  const std::string& addresses() const { return addresses_; }
  const std::string& address() const { return address_; }
  void set_addresses(std::span<const os::Address> addresses) {
    addresses_ = os::text_of(addresses);
    address_ = addresses.front().text();
  }

  /// What to tell a peer in a handshake, with the key that the peer must prove from then on.
  EndpointInfo info(const Key& key) const;

  /// Numbers calls and epochs. The numbers only grow, even for a peer that was forgotten and met again.
  std::uint64_t next_number() { return last_number_.fetch_add(1, std::memory_order_relaxed) + 1; }

  /// No transfer or ticket starts once the endpoint is closed. Whoever starts one checks this under the lock that
  /// lists it, and the closer takes each of those locks afterwards, so it misses none.
  bool closed() const { return closed_; }
  void mark_closed() {
    closed_ = true;
    page_->show_closing();
  }
  /// What a peer is told of one of this endpoint's tickets that is not valid.
  Error ticket_refusal() const { return invalid_ticket(closed()); }

  /// Whether this is a forked child's copy, whose threads don't exist.
  bool inherited() const { return fork_guard_.inherited(); }
  void require_own_process() const;
  /// As `require_own_process`, and throws std::invalid_argument if the endpoint is closed.
  void require_open() const;

  /// Waits for the steps under way, and drops every task.
  void stop_threads();
  /// Also destroys what has been left to the threads to destroy. The caller holds no lock.
  void stop();

 private:
  /// BackendContext says what each is for.
  struct Threads {
    Threads(const Settings& settings, ControlPage& page);

    /// The blocking pool is last, because the others leave it things to destroy.
    std::array<os::Executor*, 4> all() { return {&loop, &workers, &connect_pool, &blocking_pool}; }

    os::Executor loop;
    os::Executor blocking_pool;
    os::Executor workers;
    os::Executor connect_pool;
  };

  const os::ForkGuard fork_guard_;
  std::atomic<bool> closed_ = false;
  const Settings settings_;
  const Identity identity_;
  const Incarnation incarnation_;
  const std::string name_;
  std::string addresses_;
  std::string address_;
  const std::shared_ptr<ControlPage> page_;
  Staging staging_;
  Threads threads_;
  const BackendContext context_;
  const BackendList backends_;
  Ticker ticker_;
  /// Every peer's calls write this, so it must not share a cache line with what every transfer reads.
  alignas(128) std::atomic<std::uint64_t> last_number_ = 0;
};

}  // namespace crossdock
