#include "engine/ep/message_queue.h"

#include <algorithm>
#include <utility>

#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock::ep {

MessageQueue::MessageQueue(Context& context, int rank)
    : context_(context),
      channels_(*context.membership.channels),
      shape_(context.membership.layout->shape()),
      rank_(rank) {
  use_target(*context.membership.peer(rank).target);
}

MessageQueue::~MessageQueue() {
  if (transfer_) transfer_->cancel();
}

void MessageQueue::use_target(Channel::TargetId target) {
  target_ = target;
  is_by_nic_ = channels_.is_by_nic(target);
  context_.nic_targets += is_by_nic_ ? 1 : 0;
}

void MessageQueue::send(const device::Command& command) {
  if (!target_ && messages_.empty()) {
    if (const auto target = context_.reconnector.take(rank_)) use_target(*target);
  }
  const u64 flag = flags_.at(command.signal / kMaxRanks) += command.add;
  messages_.push_back({.counter = command.signal,
                       .flag = flag,
                       .to_add = command.add,
                       .block = {command.source_offset, command.target_offset, command.nbytes},
                       .is_sent = command.nbytes == 0});
  if (!target_) return;
  post(messages_.back(), first_number_ + messages_.size() - 1);
  channels_.sender.submit();
}

bool MessageQueue::post(Message& message, u64 number) {
  if (message.in_flight > 0 || message.to_add == 0) return true;
  if (context_.liveness.is_lost(rank_)) return false;
  // With masks, the flag follows the bytes as an empty write, and only if the rank still counts by then. Later steps
  // reuse the buffer without waiting for a masked rank, so its message may have been overwritten on the way.
  const std::span<const Channel::Block> blocks(&message.block, message.is_sent ? 0 : 1);
  const auto add = static_cast<std::uint32_t>(message.is_sent || !shape_.mask_failures ? message.to_add : 0);
  const Channel::PostResult result = channels_.sender.post(
      {channels_.source, *target_, blocks, message.counter, add, number * kMaxRanks + static_cast<u64>(rank_)});
  if (result == Channel::PostResult::queue_full) return false;
  if (result != Channel::PostResult::ok) {
    give_up_target(channels_.sender.error(*target_).value_or(Error(Fault::failed, "the channel refused a write")));
    return false;
  }
  message.is_sent = true;
  message.to_add -= add;
  message.was_posted = true;
  ++message.in_flight;
  ++in_flight_;
  return true;
}

void MessageQueue::on_completion(const Channel::Completion& completion) {
  --messages_.at(completion.user_data / kMaxRanks - first_number_).in_flight;
  --in_flight_;
  quiet_since_ = kNever;
  if (!completion.fault || !target_) return;
  const Error why = channels_.sender.error(*target_).value_or(Error(*completion.fault, "a write was cancelled"));
  // The rank has had its whole timeout, so it doesn't get a second one.
  if (why.fault() == Fault::timeout) context_.liveness.mark_gone(rank_, why);
  give_up_target(why);
}

void MessageQueue::give_up_target(const Error& why) {
  channels_.sender.remove_target(*std::exchange(target_, std::nullopt));
  for (Message& message : messages_) {
    message.in_doubt = message.was_posted;
    message.is_sent = false;
  }
  ++context_.failovers;
  if (why.fault() == Fault::failed) {
    warning_ =
        fmt::format("the channel from rank {} to rank {} has failed, so its messages go as ordinary transfers: {}",
                    shape_.rank, rank_, why.what());
  }
  if (!std::exchange(is_by_nic_, false)) return;
  --context_.nic_targets;
  context_.reconnector.request(rank_);
}

bool MessageQueue::progress(Instant now) {
  for (; !messages_.empty() && messages_.front().has_arrived(); messages_.pop_front()) ++first_number_;
  if (is_idle()) return false;
  if (!target_) return send_by_transfers();

  const int before = in_flight_;
  for (std::size_t index = 0; index < messages_.size() && post(messages_[index], first_number_ + index);) ++index;
  if (in_flight_ > before) channels_.sender.submit();

  // A NIC that stalls without an error would use up the whole timeout, and leave none for the failover.
  const Duration longest = Duration(shape_.timeout_ns) / 3;
  quiet_since_ = std::min(quiet_since_, now);
  if (is_by_nic_ && now - quiet_since_ > longest)
    give_up_target({Fault::failed, fmt::format("no write has ended for {}", in_seconds(longest))});
  return in_flight_ > before || !target_;
}

bool MessageQueue::send_by_transfers() {
  if (in_flight_ > 0) return false;
  Message& message = messages_.front();
  if (!transfer_) {
    transfer_ = start_transfer_for(message);
    transfer_->watch(context_.doorbell);
    return true;
  }
  if (!transfer_->done()) return false;
  if (const Error* error = transfer_->error()) {
    context_.liveness.mark_gone(rank_, *error);
  } else if (std::exchange(message.in_doubt, false)) {
    // A message that has arrived must not be sent again, since the buffers at both ends may have been reused.
    message.to_add = message.flag - std::min<u64>(*transfer_->value(), message.flag);
  } else if (std::exchange(message.is_sent, true)) {
    message.to_add = 0;
  }
  if (!transfer_->error() && !warning_.empty()) log(LogLevel::warning, std::exchange(warning_, {}));
  transfer_.reset();
  return true;
}

Transfer MessageQueue::start_transfer_for(const Message& message) const {
  const Membership::PeerMemory& peer = context_.membership.peer(rank_);
  if (message.in_doubt || message.is_sent) {
    const std::uint64_t flag_at = message.counter * sizeof(u64);
    return context_.endpoint.fetch_add(peer.mailbox->slice(flag_at, flag_at + sizeof(u64)),
                                       message.in_doubt ? 0 : message.to_add);
  }
  const auto [from, to, nbytes] = message.block;
  return context_.endpoint.write(context_.membership.relay->slice(from, from + nbytes),
                                 peer.relay->slice(to, to + nbytes));
}

}  // namespace crossdock::ep
