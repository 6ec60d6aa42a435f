#include "crossdock/endpoint.h"

#include <set>
#include <stdexcept>

#include "crossdock/interrupt.h"
#include "crossdock/limits.h"
#include "engine/endpoint/engine.h"
#include "engine/memory/signal.h"
#include "engine/os/log.h"

namespace crossdock {
namespace {

using Kind = TransferState::Kind;

constexpr std::uint64_t kWordBytes = sizeof(std::uint64_t);

template <class Source>
const Pattern& whole_word(const BasicSpan<Source>& span) {
  if (span.nbytes() != kWordBytes || span.layout().runs() != 1) {
    throw std::invalid_argument(fmt::format("a word is 8 adjacent bytes, and this span has {} in {} pieces",
                                            group_digits(span.nbytes()), group_digits(span.layout().runs())));
  }
  return span.layout().patterns().front();
}

void require_aligned(std::uint64_t address) {
  if (address % kWordBytes != 0) throw std::invalid_argument("the word's address is not aligned to 8 bytes");
}

TransferState::Word remote_word(const RemoteSpan& span, const Atomic& atomic) {
  const Pattern& word = whole_word(span);
  const std::shared_ptr<RemoteState>& holding = span.sources()[word.tag];
  const Ticket::Part& part =
      *(std::ranges::upper_bound(holding->ticket.parts, word.base, {}, &Ticket::Part::start) - 1);
  if (part.phase != Ticket::Part::kScattered) require_aligned(part.phase + word.base - part.start);
  return {holding, word.base, atomic};
}

std::string checked_note(std::string payload) {
  if (payload.size() > limits::kNotificationBytes) {
    throw std::invalid_argument(
        fmt::format("a notification may have at most {} bytes, and this has {}; write large data instead",
                    group_digits(limits::kNotificationBytes), group_digits(payload.size())));
  }
  return payload;
}

std::shared_ptr<TransferState> notification(const std::shared_ptr<Core>& core, const Peer& peer, std::string payload) {
  auto operation = std::make_shared<TransferState>(core, Kind::notify);
  operation->peer = peer.state();
  operation->of_a_layer = is_reserved(payload);
  operation->note = checked_note(std::move(payload));
  return operation;
}

Transfer move_data(const std::shared_ptr<Core>& core, Kind kind, const Span& local, const RemoteSpan& remote,
                   TransferOptions options) {
  core->require_own_process();
  if (local.nbytes() != remote.nbytes()) {
    const bool writes = kind == Kind::write;
    throw std::invalid_argument(
        fmt::format("the source has {} bytes and the target has {}; their lengths must be equal",
                    group_digits(writes ? local.nbytes() : remote.nbytes()),
                    group_digits(writes ? remote.nbytes() : local.nbytes())));
  }
  auto operation = std::make_shared<TransferState>(core, kind);
  operation->peer = first_holding(remote).peer;
  operation->nbytes = local.nbytes();
  operation->local = local.layout();
  operation->remote = remote.layout();
  operation->regions = local.sources();
  operation->holdings = remote.sources();
  if (options.signal) operation->word = remote_word(*options.signal, {.operand = 1});
  if (options.notify) operation->note = checked_note(std::move(*options.notify));
  return core->transfers.start(std::move(operation), work_before(options.after, local));
}

Transfer apply_atomic(const std::shared_ptr<Core>& core, Kind kind, const RemoteSpan& word, const Atomic& atomic) {
  const auto operation = std::make_shared<TransferState>(core, kind);
  operation->word = remote_word(word, atomic);
  operation->peer = operation->word->holding->peer;
  operation->nbytes = kWordBytes;
  return core->transfers.start(operation);
}

Ticket::Part part_of(std::string name, const Span& span, std::string description) {
  if (description.size() > limits::kDescriptionBytes) {
    throw std::invalid_argument(
        fmt::format("a span's description may have at most {} bytes", limits::kDescriptionBytes));
  }
  Ticket::Part part{.name = std::move(name), .nbytes = span.nbytes(), .description = std::move(description)};
  if (span.layout().runs() == 1) part.phase = span.layout().patterns().front().base % kWordBytes;
  return part;
}

std::string issue(Core& core, Ticket ticket, const Span& span, const After& after) {
  core.require_own_process();
  if (ticket.access < Access::read || ticket.access > Access::read_write) throw std::invalid_argument("unknown access");
  ticket.owner = core.incarnation;
  ticket.owner_name = core.name;
  ticket.owner_address = core.address;
  GpuWorks unfinished = work_before(after, span);
  {
    const auto lock = core.enter();
    ticket.credential = core.exports.add(span, ticket.access, std::move(unfinished));
  }
  return ticket.encode();
}

/// Releases a notification when a transfer that it follows succeeds, and fails it if that fails.
class Prerequisite final : public Watcher {
 public:
  Prerequisite(const Transfer& earlier, const std::shared_ptr<TransferState>& later)
      : earlier_(earlier.operation()), later_(later) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): an operation keeps its peer shared
  void ended() noexcept override {
    const std::shared_ptr<TransferState> later = later_.lock();
    if (!later) return;
    // The caller has the lock of the earlier one's endpoint. If that is ours, a thread switch can be saved. But a
    // notification to the endpoint itself ends at once, so a chain of them would recurse.
    const TransferState& ended = *earlier_.operation();
    if (!ended.error && ended.core == later->core && ended.kind != Kind::notify) {
      return later->core->transfers.satisfy(*later);
    }
    later->core->defer([later, earlier = earlier_] {
      Transfers& transfers = later->core->transfers;
      const Error* error = earlier.error();
      if (error && !later->ending()) later->report = earlier.operation()->report;  // Seeing either tells the user.
      error ? transfers.fail(*later, {error->fault(), fmt::format("it was not sent, because the {}", error->what())})
            : transfers.satisfy(*later);
    });
  }

 private:
  Transfer earlier_;
  std::weak_ptr<TransferState> later_;
};

}  // namespace

Endpoint::Endpoint(const EndpointOptions& options) : core_(std::make_shared<Core>(options)) {
  core_->start();
  list_endpoint(*this);
}

void Endpoint::close_regardless(std::optional<Duration> timeout) noexcept {
  unlist_endpoint(*this);
  if (core_->fork_guard.inherited()) {
    core_->orphan = core_;
    return;
  }
  try {
    const InterruptScope uninterrupted(nullptr);
    core_->close({timeout.value_or(this->timeout()), true}, true);
  } catch (const std::exception& error) {
    log(LogLevel::warning, error.what());
  }
}

const std::string& Endpoint::name() const { return core_->name; }

const std::string& Endpoint::address() const { return core_->address; }

std::vector<std::string> Endpoint::transports() const { return core_->transports(); }

Duration Endpoint::timeout() const { return core_->settings.timeout; }

bool Endpoint::closed() const {
  if (core_->fork_guard.inherited()) return true;
  const auto lock = core_->lock();
  return core_->closed;
}

Region Endpoint::register_memory(Memory memory) { return core_->regions.add(std::move(memory)); }

Region Endpoint::allocate(std::uint64_t nbytes, Place place) { return core_->regions.allocate(nbytes, place); }

Span Endpoint::borrow(Memory memory) { return core_->regions.borrow(std::move(memory)); }

std::string Endpoint::export_span(const Span& span, Access access, const After& after, std::string description) {
  return issue(*core_, {.access = access, .parts = {part_of("", span, std::move(description))}}, span, after);
}

std::string Endpoint::export_named(std::span<const NamedSpan> spans, Access access, const After& after) {
  Ticket ticket{.access = access, .named = true};
  std::vector<Span> parts;
  std::set<std::string_view> names;
  for (const auto& [name, span, description] : spans) {
    if (name.size() > limits::kNameBytes) {
      throw std::invalid_argument(fmt::format("a span's name may have at most {} bytes", limits::kNameBytes));
    }
    if (!names.insert(name).second)
      throw std::invalid_argument(fmt::format("the name '{}' is used twice", printable(name)));
    ticket.parts.push_back(part_of(name, span, description));
    parts.push_back(span);
  }
  return issue(*core_, std::move(ticket), Span::join(parts), after);
}

Transfer Endpoint::revoke(std::string_view ticket) {
  const Ticket decoded = Ticket::decode(ticket);
  if (decoded.owner != core_->incarnation) {
    throw std::invalid_argument(fmt::format("only its owner, {}, can revoke this ticket, and only until it restarts",
                                            printable(decoded.owner_name)));
  }
  const auto lock = core_->enter();
  return core_->exports.revoke(decoded.credential);
}

Remote Endpoint::open(std::string_view ticket) {
  Ticket decoded = Ticket::decode(ticket);
  const auto lock = core_->enter();
  return Remote(core_->router.open(std::move(decoded)));
}

Transfer Endpoint::write(const Span& source, const RemoteSpan& target, TransferOptions options) {
  return move_data(core_, Kind::write, source, target, std::move(options));
}

Transfer Endpoint::read(const RemoteSpan& source, const Span& target, TransferOptions options) {
  return move_data(core_, Kind::read, target, source, std::move(options));
}

Transfer Endpoint::fetch_add(const RemoteSpan& word, std::uint64_t value) {
  return apply_atomic(core_, Kind::fetch_add, word, {Atomic::Kind::add, value});
}

Transfer Endpoint::compare_swap(const RemoteSpan& word, std::uint64_t expected, std::uint64_t desired) {
  return apply_atomic(core_, Kind::compare_swap, word, {Atomic::Kind::compare_swap, desired, expected});
}

std::uint64_t Endpoint::wait_signal(const Span& word, std::uint64_t value, Duration timeout) {
  const Pattern& run = whole_word(word);
  require_aligned(run.base);
  const RegionState& region = *word.sources()[run.tag];
  const Instant deadline = deadline_after(timeout);
  // In short turns, each of which closing the region waits out.
  for (;;) {
    AccessGuard::Ref pass;
    {
      const auto lock = core_->enter();
      check_regions(*core_, word.sources(), false);
      pass = AccessGuard::enter({word.sources()[run.tag], &word.sources()[run.tag]->readers});
    }
    const std::uint64_t seen = await_word(run.base, region.place, value, std::min(deadline, deadline_after(20ms)));
    if (seen >= value || Clock::now() >= deadline) return seen;
  }
}

Transfer Endpoint::notify(const Peer& peer, std::string payload, std::span<const Transfer> after) {
  const auto operation = notification(core_, peer, std::move(payload));
  operation->holds = after.size();
  for (const Transfer& earlier : after) {
    earlier.done();  // throws for a parent process's
    operation->prerequisites.push_back(std::make_shared<Prerequisite>(earlier, operation));
  }
  const auto watchers = operation->prerequisites;
  Transfer transfer = core_->transfers.start(operation);
  for (std::size_t index = 0; index < after.size(); ++index) after[index].watch(watchers[index]);
  return transfer;
}

Transfer Endpoint::notify_until_delivered(const Peer& peer, std::string payload) {
  const auto operation = notification(core_, peer, std::move(payload));
  operation->persistent = true;
  return core_->transfers.start(operation);
}

std::vector<Notification> Endpoint::notifications(Duration timeout, std::string_view prefix) {
  auto lock = core_->enter();
  return core_->inbox.take(lock, timeout, prefix);
}

Stats Endpoint::stats() const {
  Stats stats{.name = name(), .address = address()};
  const auto lock = core_->lock();
  core_->transfers.count(stats);
  core_->connections.count(stats);
  stats.registration_cache = core_->cache.stats();
  stats.regions = core_->regions.count();
  stats.tickets = core_->exports.count();
  stats.queued_notifications = core_->inbox.count();
  return stats;
}

void Endpoint::close(std::optional<Duration> timeout) {
  if (!core_->fork_guard.inherited()) core_->close({timeout.value_or(this->timeout()), !timeout}, false);
}

}  // namespace crossdock
