#include "backends/libfabric/connection.h"

#include "engine/os/log.h"
#include "engine/os/system.h"
#include "engine/wire/codec.h"

namespace crossdock::libfabric {
namespace {

// Nothing says when the peer has closed a region, so the keys are forgotten and asked for again once there are this
// many.
constexpr std::size_t kMaxPeerKeys = 8192;
constexpr std::uint64_t kMaxEarlyArrivals = 1 << 16;
// Each operation costs an acknowledgement, so long slices that adjoin are joined again, up to this many bytes.
constexpr std::uint64_t kMaxJoinedBytes = 1 << 20;
constexpr std::uint64_t kLongSliceBytes = 128 << 10;
// This is within the time for which `poll_interval` is at its shortest.
constexpr Duration kBetweenProbes = 50ms;

}  // namespace

Connection::Connection(Device& device, std::shared_ptr<RegionTable> regions, const QueueOptions& options)
    : shared_keys_(device.info().shared_keys),
      max_joined_bytes_(std::min(device.info().request_bytes, kMaxJoinedBytes)),
      max_arrivals_(options.receives),
      regions_(std::move(regions)),
      endpoint_(device.open_endpoint()),
      mailbox_(device, *endpoint_),
      address_(Writer().put(mailbox_.token()).flag(endpoint_->wait_fd() < 0).raw(endpoint_->address()).take()) {}

// libfabric doesn't close an endpoint to which memory is bound.
Connection::~Connection() {
  unbind_all();
  close();
}

void Connection::connect(std::string_view address, std::weak_ptr<RegionUser> user) {
  Reader in(address);
  mailbox_.connect(in.get<std::uint64_t>());
  peer_polls_ = in.flag();
  endpoint_->connect(in.rest());
  user_ = std::move(user);
  mailbox_.flush();
}

void Connection::close() noexcept {
  if (std::exchange(closed_, true)) return;
  try {
    endpoint_->close();
  } catch (const Error& error) {
    log(LogLevel::error, error.what());
  }
}

void Connection::post(unsigned queue, std::span<const WorkRequest> chain, std::span<const Sge> sges,
                      std::optional<std::uint32_t> immediate) {
  bool moves_bytes = false;
  bool has_written = false;
  std::uint64_t last_bytes = 0;
  for (const WorkRequest& request : chain) {
    const std::span<const Sge> local = sges.first(request.sge_count);
    sges = sges.subspan(request.sge_count);
    last_bytes = 0;
    for (const Sge& sge : local) last_bytes += sge.length;
    if (last_bytes == 0) continue;
    if (local.size() > 1 || !extend_last(request, local[0])) add_rma(request, local);
    operations_.back().follows_write |= request.is_read && has_written;
    has_written |= !request.is_read;
    moves_bytes = true;
  }
  if (immediate) {
    operations_.emplace_back().message = {Message::Kind::arrival, {arrivals_sent_++, last_bytes, *immediate}};
  } else if (!moves_bytes) {
    operations_.emplace_back().message = {Message::Kind::probe};
  }
  chains_.push_back({retired_ + operations_.size(), queue});
  if (peer_polls_) keep_peer_awake();
  // A rail polls as soon as it has posted its slices, so a long one can wait to be joined by the next.
  if (max_arrivals_ == 0 && last_bytes >= kLongSliceBytes) return;
  issue();
  settle();
  mailbox_.flush();
}

void Connection::add_rma(const WorkRequest& request, std::span<const Sge> sges) {
  Rma& rma = operations_.emplace_back().rma;
  rma.address = request.address;
  rma.key = request.key;
  rma.is_read = request.is_read;
  for (const Sge& sge : sges) {
    rma.local.at(rma.count) = {os::pointer(sge.address), sge.length};
    rma.descriptors[rma.count++] = os::pointer(sge.key);
  }
  if (!shared_keys_) peer_key(request.key);
}

bool Connection::extend_last(const WorkRequest& request, const Sge& sge) {
  if (issued_ == operations_.size()) return false;
  Rma& last = operations_.back().rma;
  iovec& local = last.local[0];
  const bool alike = last.count == 1 && last.is_read == request.is_read && last.key == request.key &&
                     last.descriptors[0] == os::pointer(sge.key);
  const bool adjoins =
      last.address + local.iov_len == request.address && os::address_of(local.iov_base) + local.iov_len == sge.address;
  if (!alike || !adjoins || local.iov_len + sge.length > max_joined_bytes_) return false;
  local.iov_len += sge.length;
  return true;
}

// A peer that must poll slows down when it sees no completion, and serving reads and writes makes none.
void Connection::keep_peer_awake() {
  const Instant now = Clock::now();
  if (now - last_probe_ < kBetweenProbes) return;
  last_probe_ = now;
  mailbox_.send({Message::Kind::probe});
}

bool Connection::advance() {
  const bool completed = endpoint_->progress();
  read_messages();
  settle();
  issue();
  settle();
  mailbox_.flush();
  retire();
  return completed;
}

void Connection::issue() {
  for (; issued_ < operations_.size(); ++issued_) {
    Operation& operation = operations_[issued_];
    if (operation.message) continue;
    if (operation.follows_write && settled_ < issued_) return;
    Rma rma = operation.rma;
    if (!shared_keys_) {
      const std::optional<PeerKey> theirs = peer_key(rma.key);
      if (!theirs) return;
      rma.key = theirs->key;
      rma.address -= theirs->origin;
    }
    if (!endpoint_->post(rma, operation.request)) return;
  }
}

void Connection::settle() {
  for (; settled_ < issued_; ++settled_) {
    Operation& operation = operations_[settled_];
    if (operation.message) {
      mailbox_.send(*operation.message, &operation.request.done);
    } else if (!operation.request.done) {
      return;
    }
  }
}

void Connection::retire() {
  for (; settled_ > 0 && operations_.front().request.done; --settled_, --issued_, ++retired_) operations_.pop_front();
  for (; !chains_.empty() && chains_.front().operations <= retired_; chains_.pop_front()) {
    completions_.push_back({Completion::Kind::done, chains_.front().queue});
  }
}

std::size_t Connection::take_completions(std::span<Completion> out) {
  const std::size_t count = std::min(out.size(), completions_.size());
  for (Completion& completion : out.first(count)) {
    completion = completions_.front();
    completions_.pop_front();
    if (completion.kind == Completion::Kind::received) --arrivals_not_taken_;
  }
  return count;
}

// While too many arrivals wait to be taken, the sender is held up, as by a queue pair that has no receive posted.
void Connection::read_messages() {
  while (arrivals_not_taken_ <= max_arrivals_) {
    const std::optional<Message> message = mailbox_.receive();
    if (!message) return;
    const auto [first, second, third] = message->values;
    switch (message->kind) {
      case Message::Kind::probe:
        break;
      case Message::Kind::arrival:
        on_arrival(first, {Completion::Kind::received, 0, static_cast<std::uint32_t>(second),
                           static_cast<std::uint32_t>(third)});
        break;
      case Message::Kind::key_request:
        answer_key_request(first);
        break;
      case Message::Kind::key:
        if (const auto asked = peer_keys_.find(first); asked != peer_keys_.end()) asked->second = {second, third};
        break;
      case Message::Kind::no_such_key:
        throw Error(Fault::failed, "the peer has no such memory, or can't bind it to another endpoint");
      default:
        throw Malformed("an unknown code");
    }
  }
}

void Connection::on_arrival(std::uint64_t number, const Completion& arrival) {
  if (max_arrivals_ == 0 || number - arrivals_received_ >= kMaxEarlyArrivals ||
      !early_arrivals_.emplace(number, arrival).second) {
    throw Malformed("an immediate is out of place");
  }
  while (const auto next = early_arrivals_.extract(arrivals_received_)) {
    completions_.push_back(next.mapped());
    ++arrivals_received_;
    ++arrivals_not_taken_;
  }
}

void Connection::answer_key_request(MemoryKey handle) {
  auto found = bound_.find(handle);
  if (found == bound_.end()) {
    try {
      if (const auto memory = regions_->use(handle, user_)) {
        found = bound_.emplace(handle, endpoint_->bind_memory(*memory)).first;
      }
    } catch (const Error& error) {
      log(LogLevel::warning, error.what());
    }
  }
  if (found == bound_.end()) return mailbox_.send({Message::Kind::no_such_key, {handle}});
  mailbox_.send({Message::Kind::key, {handle, found->second->key, found->second->origin}});
}

std::optional<Connection::PeerKey> Connection::peer_key(MemoryKey handle) {
  if (const auto known = peer_keys_.find(handle); known != peer_keys_.end()) return known->second;
  if (peer_keys_.size() == kMaxPeerKeys) peer_keys_.clear();
  peer_keys_.emplace(handle, std::nullopt);
  mailbox_.send({Message::Kind::key_request, {handle}});
  return {};
}

}  // namespace crossdock::libfabric
