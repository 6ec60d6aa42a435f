#include "bindings/nccl_net/low_latency.h"

#include <atomic>
#include <cstdint>
#include <cstring>

namespace crossdock::nccl_net {
namespace {

// NCCL divides each of its buffers into this many steps, and a message of LL or LL128 has one step at most.
constexpr std::size_t kStepsPerBuffer = 8;
constexpr std::size_t kLlLineBytes = 8;
constexpr std::size_t kLl128LineBytes = 128;

template <class Word>
Word word_at(std::string_view bytes, std::size_t offset) {
  Word word;
  std::memcpy(&word, bytes.data() + offset, sizeof word);
  return word;
}

/// Whether every whole line ends in the same flag.
template <class Flag>
bool lines_end_alike(std::string_view bytes, std::size_t line_bytes) {
  for (std::size_t end = 2 * line_bytes; end <= bytes.size(); end += line_bytes) {
    if (word_at<Flag>(bytes, end - sizeof(Flag)) != word_at<Flag>(bytes, line_bytes - sizeof(Flag))) return false;
  }
  return true;
}

}  // namespace

bool may_have_flags(std::string_view bytes, std::size_t registered_bytes) {
  if (bytes.size() > registered_bytes / kStepsPerBuffer) return false;
  return lines_end_alike<std::uint64_t>(bytes, kLl128LineBytes) || lines_end_alike<std::uint32_t>(bytes, kLlLineBytes);
}

void copy_in_order(std::string_view bytes, char* target) {
  using Word = std::uint64_t;
  std::size_t copied = 0;
  // A target that is not aligned holds no flags.
  if (reinterpret_cast<std::uintptr_t>(target) % sizeof(Word) == 0) {
    for (; copied + sizeof(Word) <= bytes.size(); copied += sizeof(Word)) {
      const std::atomic_ref word(*reinterpret_cast<Word*>(target + copied));
      if ((copied + sizeof(Word)) % kLl128LineBytes == 0) {
        word.store(word_at<Word>(bytes, copied), std::memory_order_release);
      } else {
        word.store(word_at<Word>(bytes, copied), std::memory_order_relaxed);
      }
    }
  }
  bytes.copy(target + copied, bytes.size() - copied, copied);
}

}  // namespace crossdock::nccl_net
