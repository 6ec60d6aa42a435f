#include "bindings/python/mailbox.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace crossdock::python {
namespace {

constexpr std::uint64_t kRingEntries = 16;
constexpr std::uint64_t kRingBytes = kRingEntries * Mailbox::kEntryBytes;
constexpr std::size_t kLengthBytes = Mailbox::kEntryBytes - Mailbox::kMaxPayloadBytes;
constexpr std::size_t kAsleepWord = 0;
constexpr std::size_t kReadSignalWord = 1;

/// After the first two words, a mailbox has one row of words of each kind, with a word for each ring.
enum class RingWord : std::uint8_t { sent, taken, released, count };

std::size_t word_index(RingWord kind, std::size_t ring, std::size_t rings) {
  return 2 + static_cast<std::size_t>(kind) * rings + ring;
}

std::uint64_t ring_start(std::size_t ring, std::size_t rings) {
  const std::uint64_t word_bytes = word_index(RingWord::count, 0, rings) * sizeof(std::uint64_t);
  return (word_bytes + Mailbox::kEntryBytes - 1) / Mailbox::kEntryBytes * Mailbox::kEntryBytes + ring * kRingBytes;
}

Region register_bytes(Endpoint& endpoint, std::size_t nbytes) {
  const auto bytes = std::make_shared<std::vector<char>>(nbytes);
  return endpoint.register_memory({.data = bytes->data(), .nbytes = nbytes, .keeper = bytes});
}

bool has_succeeded(const Transfer& transfer) { return transfer.done() && !transfer.error(); }

}  // namespace

std::uint64_t Mailbox::nbytes_for(std::size_t rings) { return ring_start(rings, rings); }

Mailbox::Mailbox(Endpoint& endpoint, Memory memory, std::size_t rings, std::string wakeup)
    : endpoint_(endpoint),
      memory_(std::move(memory)),
      wakeup_(std::move(wakeup)),
      neighbours_(rings),
      sources_(register_bytes(endpoint, std::max<std::size_t>(rings, 1) * kEntryBytes)),
      source_bytes_(static_cast<char*>(sources_.memory().data)) {
  if (memory_.place.on_gpu() || memory_.nbytes != nbytes_for(rings)) {
    throw std::invalid_argument("a mailbox needs host memory of the size that its rings take");
  }
}

void Mailbox::connect(std::size_t ring, const RemoteSpan& mailbox, std::size_t own_ring) {
  Neighbour& neighbour = neighbours_.at(ring);
  const auto word = [&](std::size_t index) {
    return mailbox.slice(index * sizeof(std::uint64_t), (index + 1) * sizeof(std::uint64_t));
  };
  neighbour.entries = mailbox.slice(ring_start(own_ring, rings()), ring_start(own_ring + 1, rings()));
  neighbour.asleep_word = word(kAsleepWord);
  neighbour.read_signal_word = word(kReadSignalWord);
  neighbour.sent_word = word(word_index(RingWord::sent, own_ring, rings()));
  neighbour.taken_word = word(word_index(RingWord::taken, own_ring, rings()));
  neighbour.released_word = word(word_index(RingWord::released, own_ring, rings()));
  // The path of this atomic shows whether the mailbox can be mapped.
  neighbour.unconfirmed = endpoint_.fetch_add(neighbour.asleep_word, 0);
  neighbour.is_connected = true;
}

bool Mailbox::has_mail() const {
  for (std::size_t ring = 0; ring < rings(); ++ring) {
    if (std::atomic_ref(*own_word(word_index(RingWord::sent, ring, rings()))) != neighbours_[ring].read) return true;
  }
  return false;
}

// A sender writes and then reads this word. The owner does the reverse, so one of them sees the other.
void Mailbox::set_asleep(bool asleep) { std::atomic_ref(*own_word(kAsleepWord)).store(asleep ? 1 : 0); }

std::optional<std::string_view> Mailbox::peek(std::size_t ring) const {
  const std::uint64_t read = neighbours_.at(ring).read;
  const std::uint64_t unread = std::atomic_ref(*own_word(word_index(RingWord::sent, ring, rings()))) - read;
  if (unread == 0) return {};
  if (unread > kRingEntries) throw Error(Fault::failed, "a mailbox of the group has a wrong count");
  const char* entry =
      static_cast<const char*>(memory_.data) + ring_start(ring, rings()) + read % kRingEntries * kEntryBytes;
  std::uint16_t length = 0;
  std::memcpy(&length, entry, kLengthBytes);
  if (length > kMaxPayloadBytes) throw Error(Fault::failed, "a mailbox of the group has a message that is too long");
  return std::string_view(entry + kLengthBytes, length);
}

void Mailbox::pop(std::size_t ring) {
  const std::uint64_t read = ++neighbours_.at(ring).read;
  std::atomic_ref(*own_word(word_index(RingWord::taken, ring, rings()))).store(read, std::memory_order_release);
}

bool Mailbox::is_mapped(std::size_t ring) {
  Neighbour& neighbour = neighbours_.at(ring);
  if (neighbour.unconfirmed && has_succeeded(*neighbour.unconfirmed) && neighbour.unconfirmed->path() == "mapped") {
    neighbour.unconfirmed.reset();
  }
  return neighbour.is_connected && !neighbour.unconfirmed;
}

bool Mailbox::can_put(std::size_t ring) {
  if (!is_mapped(ring)) return false;
  Neighbour& neighbour = neighbours_[ring];
  if (neighbour.sent - neighbour.taken >= kRingEntries) {
    neighbour.taken = load(neighbour.taken_word).value_or(neighbour.taken);
  }
  return neighbour.sent - neighbour.taken < kRingEntries;
}

void Mailbox::put(std::size_t ring, std::string_view payload) {
  if (payload.size() > kMaxPayloadBytes) throw std::invalid_argument("the payload is too long for a mailbox");
  Neighbour& neighbour = neighbours_.at(ring);
  const std::uint64_t from = ring * kEntryBytes;
  const std::uint64_t to = neighbour.sent++ % kRingEntries * kEntryBytes;
  const std::uint64_t nbytes = kLengthBytes + payload.size();
  const auto length = static_cast<std::uint16_t>(payload.size());
  std::memcpy(source_bytes_ + from, &length, kLengthBytes);
  payload.copy(source_bytes_ + from + kLengthBytes, payload.size());
  const Transfer write = endpoint_.write(sources_.slice(from, from + nbytes), neighbour.entries.slice(to, to + nbytes),
                                         {.signal = neighbour.sent_word});
  if (!has_succeeded(write)) neighbour.unconfirmed = write;
  if (neighbour.unconfirmed || may_be_asleep(ring)) {
    keep(endpoint_.notify(peer_of(neighbour.entries), wakeup_, {&write, 1}));
  }
}

void Mailbox::add_slots(std::size_t ring, bool on_gpu, const RemoteSpan& slots) {
  std::optional<RemoteSpan>& known = neighbours_.at(ring).slots[on_gpu ? 1 : 0];
  if (known || slots.nbytes() != kSlotsOfAKind * kSlotBytes) {
    throw Error(Fault::failed, "a message of the group offers slots twice, or of a wrong size");
  }
  known = slots;
}

std::optional<unsigned> Mailbox::free_slot(std::size_t ring, bool on_gpu) {
  Neighbour& neighbour = neighbours_.at(ring);
  if (!neighbour.slots[on_gpu ? 1 : 0] || !is_mapped(ring)) return {};
  const std::uint64_t of_kind = ((1U << kSlotsOfAKind) - 1) << (on_gpu ? kSlotsOfAKind : 0);
  const auto free = [&] { return of_kind & ~(neighbour.claimed ^ neighbour.released); };
  if (free() == 0) neighbour.released = load(neighbour.released_word).value_or(neighbour.released);
  if (free() == 0) return {};
  return static_cast<unsigned>(std::countr_zero(free()));
}

RemoteSpan Mailbox::slot_span(std::size_t ring, unsigned slot, std::uint64_t nbytes) const {
  const std::optional<RemoteSpan>& slots = neighbours_.at(ring).slots.at(slot / kSlotsOfAKind);
  if (!slots || nbytes > kSlotBytes) throw std::invalid_argument("there is no such slot, or the bytes don't fit it");
  const std::uint64_t start = slot % kSlotsOfAKind * kSlotBytes;
  return slots->slice(start, start + nbytes);
}

void Mailbox::claim_slot(std::size_t ring, unsigned slot) { neighbours_.at(ring).claimed ^= 1U << slot; }

void Mailbox::set_own_slots(std::size_t ring, bool on_gpu, Memory slots) {
  if (slots.data && (slots.nbytes != kSlotsOfAKind * kSlotBytes || slots.place.on_gpu() != on_gpu)) {
    throw std::invalid_argument("the slots have a wrong size, or a wrong kind of memory");
  }
  neighbours_.at(ring).own_slots[on_gpu ? 1 : 0] = std::move(slots);
}

const char* Mailbox::own_slot(std::size_t ring, unsigned slot) const {
  const Memory& slots = neighbours_.at(ring).own_slots.at(slot / kSlotsOfAKind);
  return slots.data ? static_cast<const char*>(slots.data) + slot % kSlotsOfAKind * kSlotBytes : nullptr;
}

void Mailbox::release_slot(std::size_t ring, unsigned slot) {
  if (ring >= rings() || slot >= 2 * kSlotsOfAKind) throw std::invalid_argument("there is no such slot");
  std::atomic_ref(*own_word(word_index(RingWord::released, ring, rings()))).fetch_xor(1U << slot);
}

std::optional<std::uint64_t> Mailbox::load(const RemoteSpan& word) {
  Transfer atomic = endpoint_.fetch_add(word, 0);
  if (has_succeeded(atomic)) return atomic.value();
  keep(std::move(atomic));
  return {};
}

// A plain read takes a fraction of an atomic's time, and only one bit of this word ever changes.
bool Mailbox::may_be_asleep(std::size_t ring) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const std::uint64_t start = ring * kEntryBytes;
  const Transfer read =
      endpoint_.read(neighbours_[ring].asleep_word, sources_.slice(start, start + sizeof(std::uint64_t)));
  if (!read.done()) read.cancel();
  return read.error() || source_bytes_[start] != 0;
}

void Mailbox::keep(Transfer transfer) {
  if (kept_.size() == kept_.capacity()) std::erase_if(kept_, [](const Transfer& each) { return each.done(); });
  kept_.push_back(std::move(transfer));
}

}  // namespace crossdock::python
