#include "engine/channel/nic_sender.h"

#include <algorithm>

#include "engine/channel/id_table.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

// All threads share the endpoint's statistics, so a channel adds to them only once it has written this much.
constexpr std::uint64_t kTrafficBatch = 1 << 20;
constexpr std::uint64_t kLongestRequest = 1 << 30;

}  // namespace

NicSender::NicSender(Parts parts, const ChannelOptions& options, Duration timeout)
    : nics_(parts.nics),
      nic_(parts.nic),
      timeout_(timeout),
      target_(std::move(parts.target)),
      flush_(std::move(parts.flush)),
      connection_(std::move(parts.queue_pair)),
      request_bytes_(std::min(connection_.limits().request_bytes, kLongestRequest)),
      inline_bytes_(options.place.on_gpu() ? 0 : connection_.limits().inline_bytes) {
  // A write whose blocks don't overlap in the target always fits. A block may cross the end of a piece on both sides.
  std::uint64_t longest = std::min(request_bytes_, std::uint64_t{1} << target_.piece_bits);
  for (std::size_t nic = 0; nic < nics_.addresses().size(); ++nic) {
    longest = std::min(longest, nics_.port(nic).nic->largest_region() / 2);
  }
  requests_.resize(3 * (options.max_blocks + std::min<std::uint64_t>(parts.target_bytes / longest, 1 << 12)) + 1);
  sges_.resize(requests_.size());
  writes_.reserve(options.depth);
  chains_.reserve(connection_.limits().depth);
}

void NicSender::set_source(Channel::SourceId source, KeyTable keys) {
  const std::uint32_t slot = slot_of_id(source);
  if (slot >= sources_.size()) sources_.resize(slot + 1);
  sources_[slot] = std::move(keys);
}

Channel::PostResult NicSender::post(const Channel::Write& write) {
  // The entry is filled in place, and pushed only if its requests fit.
  QueuedWrite& queued = writes_[writes_.end()];
  queued.user_data = write.user_data;
  queued.target = write.target;
  queued.source = write.source;
  queued.immediate = write.add == 0 ? 0 : write.counter << kAddBits | write.add;
  while (!append_requests(write, queued)) [[unlikely]] {
    if (first_request_ == 0) return last_request_ == 0 ? Channel::PostResult::invalid : Channel::PostResult::queue_full;
    compact();
  }
  writes_.push();
  return Channel::PostResult::ok;
}

inline bool NicSender::append_requests(const Channel::Write& write, QueuedWrite& queued) {
  std::size_t next = last_request_;
  queued.nbytes = 0;
  if (!write.blocks.empty()) {
    const KeyTable& source = sources_[slot_of_id(write.source)];
    if (!append_whole(source, write.blocks, next, queued) && !append_split(source, write.blocks, next, queued)) {
      return false;
    }
  }
  if (queued.nbytes == 0 || flush_) [[unlikely]] {
    if (next == requests_.size()) return false;
    requests_[next] = {};
    if (queued.nbytes > 0) {
      requests_[next] = {requests_[next - 1].address + sges_[next - 1].length - 1, requests_[next - 1].key, 1, true};
      sges_[next] = {os::address_of(flush_->page.data()), 1, flush_->region->local_key};
    }
    ++next;
  }
  queued.unsent_requests = static_cast<std::uint32_t>(next - last_request_);
  last_request_ = next;
  return true;
}

// Everything that the loop reads is copied first, since the compiler must assume that its stores change the members.
inline bool NicSender::append_whole(const KeyTable& source, std::span<const Channel::Block> blocks, std::size_t& next,
                                    QueuedWrite& queued) {
  if (source.keys.size() != 1 || target_.keys.size() != 1 || blocks.size() > requests_.size() - next) return false;
  const std::uint64_t from = source.address;
  const std::uint64_t to = target_.address;
  const MemoryKey local_key = source.keys.front();
  const MemoryKey remote_key = target_.keys.front();
  const std::uint64_t longest = request_bytes_;
  const std::uint64_t longest_inline = inline_bytes_;
  WorkRequest* request = requests_.data() + next;
  Sge* sge = sges_.data() + next;
  std::uint64_t nbytes = 0;
  for (const Channel::Block& block : blocks) {
    const std::uint64_t length = block.nbytes;
    if (length - 1 >= longest) return false;
    nbytes += length;
    request->address = to + block.target_offset;
    request->key = remote_key;
    request->sge_count = 1;
    request->is_read = false;
    request->is_inline = length <= longest_inline;
    sge->address = from + block.source_offset;
    sge->length = static_cast<std::uint32_t>(length);
    sge->key = local_key;
    ++request;
    ++sge;
  }
  next += blocks.size();
  queued.nbytes = nbytes;
  return true;
}

[[gnu::noinline]] bool NicSender::append_split(const KeyTable& source, std::span<const Channel::Block> blocks,
                                               std::size_t& next, QueuedWrite& queued) {
  std::size_t at = next;
  std::uint64_t nbytes = 0;
  for (auto [from, to, left] : blocks) {
    nbytes += left;
    for (; left > 0; ++at) {
      if (at == requests_.size()) return false;
      const std::uint64_t length =
          std::min(std::min(left, request_bytes_), std::min(source.left_at(from), target_.left_at(to)));
      requests_[at] = {target_.address + to, target_.key_at(to), 1, false, length <= inline_bytes_};
      sges_[at] = {source.address + from, static_cast<std::uint32_t>(length), source.key_at(from)};
      from += length;
      to += length;
      left -= length;
    }
  }
  next = at;
  queued.nbytes = nbytes;
  return true;
}

void NicSender::compact() {
  std::copy(requests_.data() + first_request_, requests_.data() + last_request_, requests_.data());
  std::copy(sges_.data() + first_request_, sges_.data() + last_request_, sges_.data());
  last_request_ -= std::exchange(first_request_, 0);
}

void NicSender::send() {
  if (flush_) [[unlikely]]
    send_immediates();
  while (sent_ != writes_.end() && send_chain()) continue;
  if (first_request_ == last_request_) first_request_ = last_request_ = 0;
}

// A chain has one completion and at most one immediate, so it takes uncounted writes together, up to a counted one.
// It fills only a quarter of the queue, so that the NIC has work while the first chain's completion is polled.
inline bool NicSender::send_chain() {
  const unsigned depth = connection_.limits().depth;
  const std::uint32_t room = std::min(depth - requests_in_flight_, std::max(depth / 4, 1U));
  std::uint32_t requests = 0;
  std::uint32_t immediate = 0;
  bool ends_empty = false;
  // An empty request ends its chain, since the Sges of a later one would be out of step.
  while (sent_ != writes_.end() && requests < room && immediate == 0 && !ends_empty) {
    QueuedWrite& write = writes_[sent_];
    const bool carries_immediate = write.immediate != 0 && !flush_;
    if (carries_immediate && window_is_full()) break;
    const std::uint32_t taken = std::min(write.unsent_requests, room - requests);
    requests += taken;
    write.unsent_requests -= taken;
    if (write.unsent_requests > 0) break;
    ++sent_;
    ends_empty = write.nbytes == 0;
    if (carries_immediate) immediate = write.immediate;
  }
  if (requests == 0) return false;
  const std::size_t first = std::exchange(first_request_, first_request_ + requests);
  post_chain({requests_.data() + first, requests}, {sges_.data() + first, requests - (ends_empty ? 1 : 0)}, immediate);
  return true;
}

void NicSender::send_immediates() {
  for (announced_ = std::max(announced_, writes_.begin()); announced_ != done_; ++announced_) {
    const std::uint32_t immediate = writes_[announced_].immediate;
    if (immediate == 0) continue;
    if (window_is_full() || requests_in_flight_ == connection_.limits().depth) return;
    const WorkRequest empty;
    post_chain({&empty, 1}, {}, immediate);
  }
}

inline void NicSender::post_chain(std::span<const WorkRequest> requests, std::span<const Sge> sges,
                                  std::uint32_t immediate) {
  const auto count = static_cast<std::uint32_t>(requests.size());
  chains_.push() = {sent_, count};
  requests_in_flight_ += count;
  if (immediate == 0) return connection_.queue_pair().post(0, requests, sges, std::nullopt);
  ++counts_sent_;
  connection_.queue_pair().post(0, requests, sges, immediate);
}

void NicSender::progress(ChannelCompletions& out) {
  // The clock is read before the poll, so that a stop of this process between the two can't look like a stall.
  const bool overdue = quiet_since_ != kNever && Clock::now() - quiet_since_ > timeout_;
  if (poll_completions()) {
    quiet_since_ = kNever;
    finish_writes(out);
  } else if (overdue) {
    throw Error(Fault::timeout, fmt::format("the peer made no progress for {}; it may be stopped or cut off, or its "
                                            "channel may not be polled",
                                            in_seconds(timeout_)));
  } else if (quiet_since_ == kNever) {
    quiet_since_ = Clock::now();
  }
  if (!idle()) send();
}

inline bool NicSender::poll_completions() {
  bool any = false;
  connection_.poll([&](const Completion& completion) {
    any = true;
    if (completion.kind == Completion::Kind::done) {
      const PostedChain& chain = chains_.pop();
      requests_in_flight_ -= chain.requests;
      done_ = chain.writes_sent;
    } else if (completion.immediate - counts_acknowledged_ <= counts_sent_ - counts_acknowledged_) {
      counts_acknowledged_ = completion.immediate;
    } else {
      throw Malformed("it acknowledges writes that were never sent");
    }
  });
  return any;
}

inline void NicSender::finish_writes(ChannelCompletions& out) {
  while (writes_.begin() != done_) {
    if (writes_[writes_.begin()].immediate != 0) {
      if (counts_finished_ == counts_acknowledged_) break;
      ++counts_finished_;
    }
    const QueuedWrite& write = writes_.pop();
    uncounted_traffic_ += write.nbytes;
    out.push() = {write.user_data, write.target};
  }
  if (uncounted_traffic_ >= kTrafficBatch) count_traffic();
}

bool NicSender::reads(Channel::SourceId source) const {
  for (std::uint64_t at = std::max(done_, writes_.begin()); at != writes_.end(); ++at) {
    if (writes_[at].source == source && writes_[at].nbytes > 0) return true;
  }
  return false;
}

void NicSender::count_traffic() { nics_.add_traffic(nic_, Action::write, std::exchange(uncounted_traffic_, 0)); }

std::unique_ptr<QueuePairs> NicSender::release(ChannelCompletions& out) {
  try {
    poll_completions();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the target is ending, and has its reason
  }
  finish_writes(out);
  count_traffic();
  return connection_.release();
}

// An acknowledgement vouches for its write even if the NIC never reported that write as done.
void NicSender::fail_all(Fault fault, ChannelCompletions& out) {
  while (!writes_.empty()) {
    const bool done = writes_.begin() < done_;
    const QueuedWrite& write = writes_.pop();
    const bool acknowledged = counts_finished_ != counts_acknowledged_;
    if (acknowledged && write.immediate != 0) ++counts_finished_;
    const bool succeeded = acknowledged || (done && write.immediate == 0);
    out.push() = {write.user_data, write.target, succeeded ? std::nullopt : std::optional(fault)};
  }
}

}  // namespace crossdock
