#include "backends/libfabric/mailbox.h"

#include <cstring>

#include "engine/os/system.h"
#include "engine/wire/codec.h"

namespace crossdock::libfabric {
namespace {

// Only a peer that asks for keys and takes no answers can queue this many.
constexpr std::size_t kMaxQueuedMessages = 1 << 16;

}  // namespace

Mailbox::Mailbox(Device& device, RdmEndpoint& endpoint) : endpoint_(endpoint), our_token_(os::random<std::uint64_t>()) {
  memory_.exclude_from_fork();
  if (device.info().shared_keys)
    registration_ = device.register_memory({os::address_of(memory_.data()), memory_.size()});
}

void Mailbox::send(const Message& message, bool* sent) {
  if (queued_.size() == kMaxQueuedMessages) throw Malformed("it takes no answers");
  queued_.push_back({message, sent});
}

std::optional<Message> Mailbox::receive() {
  while (receives_done_ < receives_posted_) {
    const std::size_t index = kSlots + receives_done_ % kSlots;
    if (!requests_[index].done) break;
    ++receives_done_;
    Envelope envelope{};
    std::memcpy(&envelope, slot(index).iov_base, sizeof envelope);
    if (requests_[index].received_bytes == sizeof envelope && envelope.token == our_token_) return envelope.message;
  }
  return {};
}

void Mailbox::flush() {
  for (; receives_posted_ < receives_done_ + kSlots; ++receives_posted_) {
    const std::size_t index = kSlots + receives_posted_ % kSlots;
    requests_[index] = {};
    if (!endpoint_.receive(slot(index), descriptor(), requests_[index])) break;
  }
  for (; sends_done_ < sends_posted_ && requests_[sends_done_ % kSlots].done; ++sends_done_) {
    if (bool* sent = sent_flags_[sends_done_ % kSlots]) *sent = true;
  }
  for (; !queued_.empty() && sends_posted_ < sends_done_ + kSlots; ++sends_posted_, queued_.pop_front()) {
    const std::size_t index = sends_posted_ % kSlots;
    const Envelope envelope{their_token_, queued_.front().message};
    std::memcpy(slot(index).iov_base, &envelope, sizeof envelope);
    sent_flags_[index] = queued_.front().sent;
    requests_[index] = {};
    if (!endpoint_.send(slot(index), descriptor(), requests_[index])) break;
  }
}

}  // namespace crossdock::libfabric
