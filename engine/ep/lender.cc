#include "engine/ep/lender.h"

#include <algorithm>
#include <utility>

#include "crossdock/interrupt.h"
#include "engine/os/executor.h"
#include "engine/os/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/wire/codec.h"

namespace crossdock::ep {
namespace {

// Reading in place costs one more trip between the ranks, which is about as long as it takes to copy this much.
constexpr std::int64_t kLeastInput = 1 << 20;
// Memory that torch frees goes back to the driver only once the peers have unmapped it. This bounds how much can be
// late.
constexpr std::uint64_t kMostLent = std::uint64_t{4} << 30;
constexpr Duration kFreeCheckInterval = 100ms;
constexpr std::string_view kPrefix = "loan";

std::optional<GpuRange> range_of(int device, std::uint64_t address, std::uint64_t nbytes) try {
  return gpu().inspect(device, address, nbytes);
} catch (const std::exception&) {
  return {};
}

bool is_freed(const GpuRange& range) {
  const std::optional<GpuRange> now = range_of(range.device, range.base, range.size);
  return !now || now->fingerprint != range.fingerprint;
}

}  // namespace

Lender::Lender(Endpoint& endpoint, const Membership& membership)
    : endpoint_(endpoint),
      membership_(membership),
      shape_(membership.layout->shape()),
      place_(membership.arena->place()),
      thread_(os::start_thread("crossdock-lend", [this] { run(); })) {}

std::optional<Lender::Lent> Lender::find(const char* bytes, std::int64_t nbytes) {
  if (nbytes < kLeastInput) return {};
  const std::uint64_t start = os::address_of(bytes);
  const auto length = static_cast<std::uint64_t>(nbytes);
  const std::scoped_lock lock(mutex_);
  std::uint64_t lent_bytes = 0;
  for (std::size_t index = 0; index < loans_.size(); ++index) {
    std::optional<OwnLoan>& loan = loans_[index];
    if (!loan) continue;
    const GpuRange& range = loan->range;
    lent_bytes += range.size;
    if (start < range.base || start + length > range.base + range.size || is_freed(range)) continue;
    if (loan->mapped_by < shape_.ranks - 1) return {};
    loan->last_use = ++uses_;
    return Lent{static_cast<int>(index), static_cast<std::int64_t>(start - range.base), uses_};
  }
  auto* const unused = std::ranges::find_if(loans_, [](const auto& loan) { return !loan; });
  const std::optional<GpuRange> range = unused == loans_.end() ? std::nullopt : range_of(place_.device, start, length);
  if (!range || range->sharing == GpuSharing::none || lent_bytes + range->size > kMostLent) return {};
  *unused = OwnLoan{*range, os::random<u64>()};
  endpoint_.notify(peer_of(*membership_.peer(shape_.rank).mailbox), std::string(kPrefix));
  return {};
}

std::vector<std::string> Lender::stop() {
  if (!thread_.joinable()) return {};
  stopping_ = true;
  if (!endpoint_.closed()) endpoint_.notify(peer_of(*membership_.peer(shape_.rank).mailbox), std::string(kPrefix));
  thread_.join();
  for (const Transfer& transfer : transfers_) transfer.request_cancel();
  borrowed_.clear();
  std::vector<std::string> tickets;
  for (const std::optional<OwnLoan>& loan : loans_) {
    if (loan && !loan->ticket.empty()) tickets.push_back(loan->ticket);
  }
  return tickets;
}

void Lender::run() {
  const InterruptScope scope([this] {
    if (stopping_) throw Error(Fault::cancelled, "the rank has left its group");
  });
  while (!stopping_ && !endpoint_.closed()) {
    // A loan that goes wrong is never complete, so its combines go on being staged.
    const auto attempt = [this](const std::function<void()>& function) {
      try {
        function();
      } catch (const std::exception& error) {
        log(LogLevel::debug, fmt::format("rank {} can't share a combine's input: {}", shape_.rank, error.what()));
      }
    };
    std::vector<Notification> notifications;
    attempt([&] { notifications = endpoint_.notifications(kFreeCheckInterval, kPrefix); });
    for (const Notification& notification : notifications) attempt([&] { receive(notification); });
    attempt([&] { update_loans(); });
    std::erase_if(transfers_, [](const Transfer& transfer) { return transfer.done(); });
  }
}

void Lender::update_loans() {
  for (int index = 0; index < kMaxLoans && !stopping_; ++index) {
    std::optional<OwnLoan>& slot = loans_[static_cast<std::size_t>(index)];
    std::unique_lock lock(mutex_);
    if (!slot) continue;
    const OwnLoan loan = *slot;
    if (!std::exchange(slot->is_offered, true)) {
      lock.unlock();
      const std::string ticket =
          endpoint_.export_span(endpoint_.borrow({os::pointer(loan.range.base), loan.range.size, place_}));
      lock.lock();
      slot->ticket = ticket;
      lock.unlock();
      send_to_peers(Kind::lend, index, loan.id, ticket);
    } else if (device::load_acquire(&membership_.own_mailbox().loan_uses[index]) >= loan.last_use &&
               is_freed(loan.range)) {
      slot.reset();
      lock.unlock();
      send_to_peers(Kind::end, index, loan.id);
      if (!loan.ticket.empty()) transfers_.push_back(endpoint_.revoke(loan.ticket));
    }
  }
}

void Lender::receive(const Notification& notification) {
  if (notification.payload == kPrefix) return;  // It only wakes this thread.
  Reader in(std::string_view(notification.payload).substr(kPrefix.size()));
  const Kind kind = in.choice(Kind::lend, Kind::end);
  const auto rank = static_cast<int>(in.count(static_cast<std::size_t>(shape_.ranks) - 1));
  const auto index = static_cast<int>(in.count(kMaxLoans - 1));
  const auto id = in.get<u64>();
  if (notification.peer != peer_of(*membership_.peer(rank).mailbox)) return;
  if (kind == Kind::lend) return borrow(rank, index, id, in.rest());
  if (kind == Kind::mapped) {
    const std::scoped_lock lock(mutex_);
    if (auto& loan = loans_[static_cast<std::size_t>(index)]; loan && loan->id == id) ++loan->mapped_by;
  } else if (const auto found = borrowed_.find({rank, index}); found != borrowed_.end() && found->second.id == id) {
    std::atomic_ref(membership_.own_mailbox().loans[index][rank]).store(0);
    borrowed_.erase(found);
  }
}

void Lender::borrow(int rank, int loan, u64 id, std::string_view ticket) {
  const std::optional<Loan> mapped = endpoint_.map(endpoint_.open(ticket), place_);
  if (!mapped) return;
  std::atomic_ref(membership_.own_mailbox().loans[loan][rank]).store(os::address_of(mapped->data()));
  borrowed_.insert_or_assign({rank, loan}, Borrowed{id, *mapped});
  send(rank, Kind::mapped, loan, id);
}

void Lender::send(int rank, Kind kind, int loan, u64 id, std::string_view ticket) {
  Writer out;
  out.raw(kPrefix).put(kind).put(shape_.rank).put(loan).put(id).raw(ticket);
  transfers_.push_back(endpoint_.notify_until_delivered(peer_of(*membership_.peer(rank).mailbox), out.take()));
}

void Lender::send_to_peers(Kind kind, int loan, u64 id, std::string_view ticket) {
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    if (rank != shape_.rank) send(rank, kind, loan, id, ticket);
  }
}

}  // namespace crossdock::ep
