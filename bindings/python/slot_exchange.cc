#include "bindings/python/slot_exchange.h"

#include <algorithm>
#include <stdexcept>

#include "bindings/python/polling.h"

namespace crossdock::python {
namespace {

// A write that takes longer is cancelled, and the call is left to the scheduler, which keeps its timeout. The limit
// outlasts a switch between processes that share a GPU without MPS.
constexpr Duration kLongestSlotWrite = std::chrono::milliseconds(5);

// How msgpack begins an 8-bit integer, and that integer with all bits set. An `InSlot` has its slot before its number.
constexpr std::string_view kBlankSlot = "\xcc\xff";

std::size_t slot_position(std::string_view message) { return message.size() - kBlankNumber.size() - 1; }

void fill_in(std::string& message, unsigned slot, std::uint64_t number) {
  message[slot_position(message)] = static_cast<char>(slot);
  fill_in_number(message, number);
}

}  // namespace

SlotExchange::SlotExchange(Mailbox& mailbox, MessageCounts counts, Place place, std::vector<Part> sends,
                           std::vector<Part> receives, std::optional<ExchangeOutput> output)
    : mailbox_(mailbox),
      counts_(counts),
      place_(place),
      sends_(std::move(sends)),
      receives_(std::move(receives)),
      output_(output),
      target_slots_(sends_.size()),
      slots_(receives_.size()) {
  const std::string blanks = std::string(kBlankSlot).append(kBlankNumber);
  const auto is_valid = [&](const Part& part) {
    return part.ring < mailbox.rings() && counts.has_rank(part.rank) && part.nbytes <= Mailbox::kSlotBytes &&
           part.message.size() <= Mailbox::kMaxPayloadBytes && part.message.ends_with(blanks);
  };
  if (!std::ranges::all_of(sends_, is_valid) || !std::ranges::all_of(receives_, is_valid)) {
    throw std::invalid_argument("a part of an exchange has a wrong rank, size or message");
  }
  for (const Part& send : sends_) source_bytes_ = std::max(source_bytes_, send.offset + send.nbytes);
  unsigned blocks = 0;
  for (const Part& receive : receives_) {
    if (receive.nbytes == 0) continue;
    if (blocks++ > 0 && receive.nbytes != block_bytes_) throw std::invalid_argument("the blocks differ in size");
    block_bytes_ = receive.nbytes;
  }
  if (blocks >= collectives::kMaxBlocks ||
      (output && ((output->own && output->own->position > blocks) || (output->reduction && !place.on_gpu())))) {
    throw std::invalid_argument("an exchange can't make that output");
  }
}

SlotExchange::Outcome SlotExchange::run(void* source, std::span<char* const> outputs, void* stream, Duration patience,
                                        bool may_receive) {
  if (!is_possible() || (place_.on_gpu() && !await_stream(stream, place_.device, patience)) || !write_slots(source)) {
    return Outcome::declined;
  }
  bool delivered = true;
  for (std::size_t index = 0; index < sends_.size(); ++index) {
    Part& send = sends_[index];
    if (send.nbytes > 0) mailbox_.claim_slot(send.ring, target_slots_[index]);
    fill_in(send.message, target_slots_[index], counts_.sent[send.rank]++);
    mailbox_.put(send.ring, send.message);
    delivered = delivered && !mailbox_.unconfirmed(send.ring);
  }
  if (!delivered || !(receives_.empty() || (may_receive && take_messages(patience)))) return Outcome::sent;
  if (block_bytes_ == 0) return Outcome::finished;
  if (!output_) return Outcome::received;
  output_->make(received_blocks(), static_cast<const char*>(source), outputs, place_, stream);
  release();
  return Outcome::finished;
}

bool SlotExchange::is_possible() {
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
bool SlotExchange::write_slots(void* source) {
  if (source_bytes_ == 0) return true;
  Endpoint& endpoint = mailbox_.endpoint();
  const Span whole = endpoint.borrow({.data = source, .nbytes = source_bytes_, .place = place_, .read_only = true});
  ScopedTransfers writes(sends_.size());
  for (std::size_t index = 0; index < sends_.size(); ++index) {
    const Part& send = sends_[index];
    if (send.nbytes == 0) continue;
    writes.add(endpoint.write(whole.slice(send.offset, send.offset + send.nbytes),
                              mailbox_.slot_span(send.ring, target_slots_[index], send.nbytes)));
  }
  return writes.succeed_within(kLongestSlotWrite);
}

// Any message but the very one that is expected is left for the scheduler, which knows what to make of it.
bool SlotExchange::take_messages(Duration patience) {
  const Instant deadline = Clock::now() + patience;
  for (std::size_t index = 0; index < receives_.size(); ++index) {
    Part& receive = receives_[index];
    const std::optional<std::string_view> payload = await_payload(mailbox_, receive.ring, deadline);
    if (!payload || payload->size() != receive.message.size()) return false;
    const unsigned slot = static_cast<unsigned char>((*payload)[slot_position(*payload)]);
    const bool is_of_kind = slot / Mailbox::kSlotsOfAKind == (place_.on_gpu() ? 1U : 0U);
    if (receive.nbytes > 0 && !(is_of_kind && mailbox_.own_slot(receive.ring, slot))) return false;
    fill_in(receive.message, slot, counts_.received[receive.rank]);
    if (*payload != receive.message) return false;
    slots_[index] = slot;
  }
  for (const Part& receive : receives_) {
    mailbox_.pop(receive.ring);
    ++counts_.received[receive.rank];
  }
  return true;
}

collectives::Blocks SlotExchange::received_blocks() const {
  collectives::Blocks blocks{.nbytes = block_bytes_};
  for (std::size_t index = 0; index < receives_.size(); ++index) {
    const Part& receive = receives_[index];
    if (receive.nbytes > 0) blocks.data[blocks.count++] = mailbox_.own_slot(receive.ring, slots_[index]);
  }
  return blocks;
}

void SlotExchange::release() {
  for (std::size_t index = 0; index < receives_.size(); ++index) {
    if (receives_[index].nbytes > 0) mailbox_.release_slot(receives_[index].ring, slots_[index]);
  }
}

}  // namespace crossdock::python
