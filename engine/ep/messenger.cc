#include "engine/ep/messenger.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "engine/os/system.h"

namespace crossdock::ep {
namespace {

/// The blocks that copy a message from offset `from` of one relay to offset `to` of another: its first `head_bytes`,
/// and then the listed rows and their scales. Adjacent rows make one block.
Blocks blocks_of(const MessageHeader& header, std::int64_t from, std::int64_t to, std::int64_t head_bytes,
                 const std::vector<std::int64_t>& rows) {
  Blocks blocks;
  const auto add = [&](std::int64_t offset, std::int64_t nbytes) {
    const Channel::Block block{static_cast<std::uint64_t>(from + offset), static_cast<std::uint64_t>(to + offset),
                               static_cast<std::uint64_t>(nbytes)};
    if (!blocks.empty() && blocks.back().source_offset + blocks.back().nbytes == block.source_offset) {
      blocks.back().nbytes += block.nbytes;
    } else if (nbytes > 0) {
      blocks.push_back(block);
    }
  };
  add(0, head_bytes);
  for (const std::int64_t row : rows) add(header.layout.scales_at + row * header.scale_bytes, header.scale_bytes);
  for (const std::int64_t row : rows) add(header.layout.rows_at + row * header.row_bytes, header.row_bytes);
  return blocks;
}

}  // namespace

Messenger::Messenger(Endpoint& endpoint, const Membership& membership, Liveness& liveness,
                     std::shared_ptr<Doorbell> doorbell)
    : layout_(*membership.layout),
      shape_(layout_.shape()),
      mailbox_(membership.own_mailbox()),
      channels_(*membership.channels),
      relay_(static_cast<char*>(membership.relay->memory().data)),
      context_{endpoint, membership, liveness, std::move(doorbell)},
      rows_by_node_(static_cast<std::size_t>(shape_.nodes)) {
  const bool stages_sleep = !membership.arena->place().on_gpu();
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    if (!membership.peer(rank).target) continue;
    queues_.try_emplace(rank, context_, rank);
    for (int buffer = 0; buffer < kBuffers && stages_sleep; ++buffer)
      watched_flags_.emplace_back(&reinterpret_cast<Flags*>(relay_)->ready[buffer][rank], 0);
  }
}

bool Messenger::poll_commands() {
  bool any = false;
  for (int buffer = 0; buffer < kBuffers; ++buffer) {
    const u64 command = std::atomic_ref(mailbox_.commands[buffer]).load();
    if (command == std::exchange(last_commands_[static_cast<std::size_t>(buffer)], command)) continue;
    command % 2 == 0 ? send_tokens(buffer, command / 2) : send_sums(buffer, command / 2);
    any = true;
  }
  return any;
}

// A later step may be overwriting the message if all its receivers are masked, so the header may be anything.
std::optional<MessageHeader> Messenger::header_at(std::int64_t offset) const {
  const MessageHeader header = TokenMessage(relay_ + offset, shape_).header();
  const auto is_within = [](std::int64_t value, std::int64_t least, std::int64_t most) {
    return value >= least && value <= most;
  };
  if (!is_within(header.tokens, 0, shape_.max_tokens) || !is_within(header.top_k, 1, shape_.top_k) ||
      !is_within(header.rows_per_token, 1, header.top_k) || header.local_experts < 1)
    return {};
  const auto fits = [&](std::int64_t start, std::int64_t each) {
    return each >= 0 && is_within(start, 0, layout_.message_bytes() - header.tokens * each);
  };
  if (!fits(header.layout.entries_at, header.top_k * std::int64_t{sizeof(Entry)}) ||
      !fits(header.layout.scales_at, header.scale_bytes) ||
      !fits(header.layout.rows_at, std::int64_t{header.rows_per_token} * header.row_bytes))
    return {};
  return header;
}

void Messenger::send_tokens(int buffer, u64 flag) {
  const std::int64_t from = layout_.outgoing_tokens_at(buffer);
  const std::optional<MessageHeader> header = header_at(from);
  if (!header) return;
  const TokenMessage message(relay_ + from, header->layout);
  const int entries = header->tokens * header->top_k;
  for (std::vector<std::int64_t>& tokens : rows_by_node_) tokens.clear();
  for (int index = 0; index < entries; ++index) {
    const int expert = message.entries()[index].expert;
    if (expert < 0 || expert / header->local_experts >= shape_.ranks) continue;
    std::vector<std::int64_t>& tokens =
        rows_by_node_[static_cast<std::size_t>(layout_.node_of(expert / header->local_experts))];
    if (tokens.empty() || tokens.back() != index / header->top_k) tokens.push_back(index / header->top_k);
  }
  // Each rank starts with the node after its own, so that they don't all write to one node at once.
  for (int turn = 1; turn < shape_.nodes; ++turn) {
    const int node = (layout_.node_of(shape_.rank) + turn) % shape_.nodes;
    const int gateway = layout_.gateway(shape_.rank, node);
    if (layout_.are_neighbours(shape_.rank, gateway) || context_.liveness.is_lost(gateway)) continue;
    send(gateway, buffer, flag,
         blocks_of(*header, from, layout_.incoming_tokens_at(shape_.rank, node, buffer),
                   header->layout.entries_at + entries * std::int64_t{sizeof(Entry)},
                   rows_by_node_[static_cast<std::size_t>(node)]));
  }
}

void Messenger::send_sums(int buffer, u64 flag) {
  const int here = layout_.node_of(shape_.rank);
  for (int turn = 1; turn < shape_.ranks; ++turn) {
    const int source = (shape_.rank + turn) % shape_.ranks;
    if (layout_.node_of(source) == here || layout_.gateway(source, here) != shape_.rank ||
        context_.liveness.is_lost(source))
      continue;
    if (layout_.are_neighbours(shape_.rank, source)) {
      send(source, buffer, flag, {});  // A neighbour reads its sums in this rank's arena, and needs only the flag.
      continue;
    }
    const std::int64_t from = layout_.outgoing_sums_at(source, here, buffer);
    const std::optional<MessageHeader> header = header_at(from);
    if (!header) continue;
    const TokenMessage message(relay_ + from, header->layout);
    std::vector<std::int64_t>& rows = rows_by_node_[static_cast<std::size_t>(layout_.node_of(source))];
    rows.clear();
    for (int token = 0; token < header->tokens; ++token) {
      auto bits = static_cast<unsigned>(message.row_masks()[token]);
      for (; bits != 0 && std::countr_zero(bits) < header->rows_per_token; bits &= bits - 1)
        rows.push_back(std::int64_t{token} * header->rows_per_token + std::countr_zero(bits));
    }
    send(source, buffer, flag,
         blocks_of(*header, from, layout_.incoming_sums_at(source, here, buffer), sizeof(MessageHeader), rows));
  }
}

void Messenger::send(int rank, int buffer, u64 flag, Blocks blocks) {
  std::uint64_t nbytes = 0;
  for (const Channel::Block& block : blocks) nbytes += block.nbytes;
  bytes_sent_ += static_cast<std::int64_t>(nbytes);
  ++messages_sent_;
  queues_.at(rank).send(buffer, flag, std::move(blocks));
}

bool Messenger::poll(Instant now) {
  if (channels_.receives_by_nic) {
    channels_.receiver.poll({});
    wake_waiting_stages();
  }
  std::array<Channel::Completion, 16> completions;
  const std::size_t count = channels_.sender.poll(completions);
  for (const Channel::Completion& completion : std::span(completions).first(count))
    queues_.at(MessageQueue::rank_of(completion)).on_completion(completion);
  // A queue must see all of its completions before it takes their absence for a stall.
  if (count == completions.size()) return true;
  bool any = count > 0;
  for (auto& [rank, queue] : queues_) any |= queue.progress(now);
  return any;
}

void Messenger::wake_waiting_stages() {
  for (auto& [flag, seen] : watched_flags_) {
    const u64 value = std::atomic_ref(*flag).load();
    if (std::exchange(seen, value) != value) os::futex_wake(flag);
  }
}

Doorbell::Descriptors Messenger::arm() {
  sender_is_armed_ = writes_take_time_ ||
                     std::ranges::any_of(queues_, [](const auto& one) { return one.second.has_writes_in_flight(); });
  return {sender_is_armed_ ? channels_.sender.arm() : -1, channels_.receives_by_nic ? channels_.receiver.arm() : -1};
}

bool Messenger::start_messages() {
  while (poll(Clock::now())) continue;
  writes_take_time_ = !is_idle();
  return writes_take_time_ && !sender_is_armed_;
}

bool Messenger::is_idle() const {
  return std::ranges::all_of(queues_, [](const auto& one) { return one.second.is_idle(); });
}

void Messenger::add_stats(ProxyStats& stats) const {
  stats.messages = messages_sent_;
  stats.bytes = bytes_sent_;
  stats.nic_targets = context_.nic_targets;
  stats.failovers = context_.failovers;
}

}  // namespace crossdock::ep
