#include "engine/channel/nic_receiver.h"

#include "engine/wire/codec.h"

namespace crossdock {

void NicReceiver::progress() {
  connection_.poll([this](const Completion& completion) {
    if (completion.kind == Completion::Kind::done) {
      --acknowledgements_in_flight_;
      return;
    }
    const std::uint32_t index = completion.immediate >> kAddBits;
    if (index >= counters_.size()) throw Malformed("a write names no counter");
    std::atomic_ref(counters_[index]).fetch_add(completion.immediate & limits::kChannelAdd);
    ++counted_;
  });
  acknowledge();
}

void NicReceiver::acknowledge() {
  if (acknowledged_ == counted_ || acknowledgements_in_flight_ == connection_.limits().depth) return;
  const WorkRequest empty;
  connection_.queue_pair().post(0, {&empty, 1}, {}, counted_);
  acknowledged_ = counted_;
  ++acknowledgements_in_flight_;
}

bool NicReceiver::has_unheard_counts() noexcept try {
  connection_.poll([this](const Completion& completion) {
    if (completion.kind == Completion::Kind::done) --acknowledgements_in_flight_;
  });
  acknowledge();
  return acknowledgements_in_flight_ > 0;
} catch (const std::exception&) {
  return false;  // The holder can no longer be told.
}

}  // namespace crossdock
