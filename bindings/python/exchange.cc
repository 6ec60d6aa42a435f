#include "bindings/python/exchange.h"

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "engine/os/clock.h"

namespace crossdock::python {
namespace {

// A write that takes longer is cancelled, and the call is left to the scheduler, which keeps its timeout. The limit
// outlasts a switch between processes that share a GPU without MPS.
constexpr Duration kLongestSlotWrite = std::chrono::milliseconds(5);
// A longer wait may be for a rank that needs this processor.
constexpr Duration kSpinWithoutYielding = std::chrono::microseconds(50);

// How msgpack ends an `InSlot` whose slot and number have all bits set.
constexpr std::string_view kBlankEnding = "\xcc\xff\xa6number\xcf\xff\xff\xff\xff\xff\xff\xff\xff";

std::size_t slot_position(std::string_view message) { return message.size() - kBlankEnding.size() + 1; }

void fill_in(std::string& message, unsigned slot, std::uint64_t number) {
  message[slot_position(message)] = static_cast<char>(slot);
  for (std::size_t byte = 1; byte <= sizeof number; ++byte, number >>= 8U) {
    message[message.size() - byte] = static_cast<char>(number);
  }
}

template <class Condition>
bool spin_until(const Condition& is_met, Duration patience) {
  if (is_met()) return true;
  const Instant start = Clock::now();
  while (!is_met()) {
    const Duration waited = Clock::now() - start;
    if (waited >= patience) return false;
    if (waited >= kSpinWithoutYielding) std::this_thread::yield();
  }
  return true;
}

/// Writes from memory that only the caller keeps alive, which therefore end before they go out of scope.
struct ScopedWrites {
  ScopedWrites() = default;
  ScopedWrites(const ScopedWrites&) = delete;
  ScopedWrites& operator=(const ScopedWrites&) = delete;
  ~ScopedWrites() { end(); }

  void end() const {
    for (const Transfer& write : transfers) {
      if (!write.done()) write.cancel();
    }
  }

  std::vector<Transfer> transfers;
};

}  // namespace

bool await_stream(void* stream, int device, Duration patience) {
  After mark;
  try {
    mark = mark_now({.stream = {{stream, device}}}, device);
  } catch (const std::invalid_argument&) {
    return false;
  }
  return spin_until([&] { return is_done(mark); }, patience);
}

bool await_mail(const Mailbox& mailbox, Duration patience) {
  return spin_until([&] { return mailbox.has_mail(); }, patience);
}

Exchange::Exchange(Mailbox& mailbox, Place place, std::vector<Part> sends, std::vector<Part> receives,
                   std::span<std::uint64_t> sent, std::span<std::uint64_t> received)
    : mailbox_(mailbox),
      place_(place),
      sends_(std::move(sends)),
      receives_(std::move(receives)),
      sent_(sent),
      received_(received),
      target_slots_(sends_.size()),
      slots_(receives_.size()) {
  const auto is_valid = [&](const Part& part) {
    return part.ring < mailbox.rings() && part.rank < std::min(sent.size(), received.size()) &&
           part.nbytes <= Mailbox::kSlotBytes && part.message.size() <= Mailbox::kMaxPayloadBytes &&
           part.message.ends_with(kBlankEnding);
  };
  if (!std::ranges::all_of(sends_, is_valid) || !std::ranges::all_of(receives_, is_valid)) {
    throw std::invalid_argument("a part of an exchange has a wrong rank, size or message");
  }
  for (const Part& send : sends_) source_bytes_ = std::max(source_bytes_, send.offset + send.nbytes);
}

Exchange::Outcome Exchange::run(void* source, void* stream, Duration patience, bool may_receive) {
  if (!is_possible() || (place_.on_gpu() && !await_stream(stream, place_.device, patience)) || !write_slots(source)) {
    return Outcome::declined;
  }
  bool delivered = true;
  for (std::size_t index = 0; index < sends_.size(); ++index) {
    Part& send = sends_[index];
    if (send.nbytes > 0) mailbox_.claim_slot(send.ring, target_slots_[index]);
    fill_in(send.message, target_slots_[index], sent_[send.rank]++);
    mailbox_.put(send.ring, send.message);
    delivered = delivered && !mailbox_.unconfirmed(send.ring);
  }
  return delivered && (receives_.empty() || (may_receive && take_messages(patience))) ? Outcome::received
                                                                                      : Outcome::sent;
}

bool Exchange::is_possible() {
  for (std::size_t index = 0; index < sends_.size(); ++index) {
    const Part& send = sends_[index];
    const std::optional<unsigned> slot = send.nbytes > 0 ? mailbox_.free_slot(send.ring, place_.on_gpu()) : 0U;
    if (!slot || !mailbox_.can_put(send.ring)) return false;
    target_slots_[index] = *slot;
  }
  return std::ranges::all_of(receives_, [&](const Part& receive) { return mailbox_.is_mapped(receive.ring); });
}

// The slots are claimed only afterwards, so they stay free if a write fails. A failed write's late bytes never
// overwrite those of a later one.
bool Exchange::write_slots(void* source) {
  if (source_bytes_ == 0) return true;
  Endpoint& endpoint = mailbox_.endpoint();
  const Span whole = endpoint.borrow({.data = source, .nbytes = source_bytes_, .place = place_, .read_only = true});
  ScopedWrites writes;
  writes.transfers.reserve(sends_.size());
  for (std::size_t index = 0; index < sends_.size(); ++index) {
    const Part& send = sends_[index];
    if (send.nbytes == 0) continue;
    writes.transfers.push_back(endpoint.write(whole.slice(send.offset, send.offset + send.nbytes),
                                              mailbox_.slot_span(send.ring, target_slots_[index], send.nbytes)));
  }
  wait_for(writes.transfers, kLongestSlotWrite, false);
  writes.end();
  return std::ranges::count_if(writes.transfers, &Transfer::error) == 0;
}

// Any message but the very one that is expected is left for the scheduler, which knows what to make of it.
bool Exchange::take_messages(Duration patience) {
  const Instant start = Clock::now();
  for (std::size_t index = 0; index < receives_.size(); ++index) {
    Part& receive = receives_[index];
    std::optional<std::string_view> payload;
    spin_until([&] { return (payload = mailbox_.peek(receive.ring)).has_value(); }, patience - (Clock::now() - start));
    if (!payload || payload->size() != receive.message.size()) return false;
    const unsigned slot = static_cast<unsigned char>((*payload)[slot_position(*payload)]);
    if (receive.nbytes > 0 && slot / Mailbox::kSlotsOfAKind != (place_.on_gpu() ? 1U : 0U)) return false;
    fill_in(receive.message, slot, received_[receive.rank]);
    if (*payload != receive.message) return false;
    slots_[index] = slot;
  }
  for (const Part& receive : receives_) {
    mailbox_.pop(receive.ring);
    ++received_[receive.rank];
  }
  return true;
}

void Exchange::release() {
  for (std::size_t index = 0; index < receives_.size(); ++index) {
    if (receives_[index].nbytes > 0) mailbox_.release_slot(receives_[index].ring, slots_[index]);
  }
}

}  // namespace crossdock::python
