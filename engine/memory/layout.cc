// Slices layouts, and selects from them, without expanding their patterns into runs.

#include "crossdock/layout.h"

#include <limits>

#include "engine/memory/id_pool.h"
#include "engine/memory/run_list.h"
#include "engine/os/cursor.h"

namespace crossdock {

void Layout::append(Pattern pattern) {
  const std::uint64_t length = pattern.nbytes();
  if (length == 0) return;
  if (pattern.count == 1 && pattern.ids) pattern = Pattern::run(pattern.address(0), length, pattern.tag);
  pattern.start = nbytes_;
  nbytes_ += length;
  if (!pattern.ids && !patterns_.empty()) {
    Pattern& last = patterns_.back();
    if (!last.ids && last.tag == pattern.tag && last.high == pattern.base) {
      last.size += length;
      last.high += length;
      return;
    }
  }
  runs_ += pattern.count;
  blocks_ += pattern.blocks();
  patterns_.push_back(std::move(pattern));
}

// Appends up to three patterns: a partial run at each end, and between them the whole runs, which still share the
// original's ids.
void Layout::append_part(const Pattern& pattern, std::uint64_t from, std::uint64_t to) {
  std::uint64_t first = pattern.index_of(from);
  if (const std::uint64_t skipped = from - pattern.bytes_before(first); skipped > 0 || !pattern.ids) {
    const std::uint64_t length = std::min(pattern.length(first) - skipped, to - from);
    append(Pattern::run(pattern.address(first) + skipped, length, pattern.tag));
    if (from + length == to) return;
    ++first;
  }
  const std::uint64_t last = to == pattern.nbytes() ? pattern.count : pattern.index_of(to);
  if (last > first) {
    Pattern whole = pattern;
    whole.keep(first, last);
    append(std::move(whole));
  }
  if (const std::uint64_t rest = to - pattern.bytes_before(last); rest > 0) {
    append(Pattern::run(pattern.address(last), rest, pattern.tag));
  }
}

void Layout::append_slice(const Layout& from, std::uint64_t offset, std::uint64_t length) {
  if (length == 0) return;
  for (const Pattern* pattern = from.find(offset); length > 0; ++pattern) {
    const std::uint64_t inside = offset - pattern->start;
    const std::uint64_t taken = std::min(pattern->nbytes() - inside, length);
    append_part(*pattern, inside, inside + taken);
    offset += taken;
    length -= taken;
  }
}

Layout Layout::slice(std::uint64_t offset, std::uint64_t length) const {
  Layout part;
  part.append_slice(*this, offset, length);
  return part;
}

bool Layout::append_selection(const Layout& outer, const Pattern& inner, std::uint64_t max_blocks) {
  if (inner.nbytes() == 0) return true;
  if (const Cursor at(outer, inner.low); at.left() >= inner.high - inner.low) {
    Pattern moved = inner;
    moved.shift(at.address() - inner.low);
    moved.tag = at.tag();
    append(std::move(moved));
    return true;
  }
  if (inner.count == 1) {
    append_slice(outer, inner.address(0), inner.length(0));
    return true;
  }

  RunList list(*this);
  for (std::uint64_t index = 0; index < inner.count; ++index) {
    Cursor at(outer, inner.address(index));
    for (std::uint64_t wanted = inner.length(index); wanted > 0;) {
      if (blocks_ + list.pending() > max_blocks) {
        list.flush();
        return false;
      }
      const std::uint64_t length = std::min(at.left(), wanted);
      list.add(at.address(), length, at.tag());
      at.advance(length);
      wanted -= length;
    }
  }
  list.flush();
  return true;
}

std::uint64_t Layout::fit(std::uint64_t offset, std::uint64_t max_bytes, std::uint64_t max_runs) const {
  return fit(offset, max_bytes, max_runs, false);
}

std::uint64_t Layout::fit_blocks(std::uint64_t offset, std::uint64_t max_bytes, std::uint64_t max_blocks) const {
  return fit(offset, max_bytes, max_blocks, true);
}

std::uint64_t Layout::fit(std::uint64_t offset, std::uint64_t max_bytes, std::uint64_t limit, bool by_blocks) const {
  const std::uint64_t end = offset + std::min(max_bytes, nbytes_ - offset);
  if ((by_blocks ? blocks_ : runs_) <= limit) return end - offset;
  std::uint64_t reached = offset;
  for (const Pattern* pattern = end > offset ? find(offset) : nullptr; reached < end && limit > 0; ++pattern) {
    const std::uint64_t first = pattern->index_of(reached - pattern->start);
    const std::uint64_t cells = by_blocks ? pattern->cells : 1;
    const std::uint64_t before = (pattern->skipped + first) % cells;
    const std::uint64_t taken = std::min((before + pattern->count - first + cells - 1) / cells, limit);
    reached = pattern->start + pattern->bytes_before(std::min(first - before + taken * cells, pattern->count));
    limit -= taken;
  }
  return std::min(reached, end) - offset;
}

void RunList::add(std::uint64_t address, std::uint64_t length, std::uint32_t tag) {
  if (length == 0) return;
  if (tag != tag_) flush();
  tag_ = tag;
  if (!addresses_.empty() && addresses_.back() + lengths_.back() == address) {
    lengths_.back() += length;
  } else {
    addresses_.push_back(address);
    lengths_.push_back(length);
  }
}

void RunList::flush() {
  const std::size_t count = addresses_.size();
  if (count == 1) {
    target_.append(Pattern::run(addresses_[0], lengths_[0], tag_));
  } else if (count > 1) {
    const bool uniform = std::ranges::count(lengths_, lengths_[0]) == std::ssize(lengths_);
    const auto storage = allocate_ids(uniform ? count : 2 * count + 1);
    Pattern pattern{.count = count, .size = lengths_[0], .stride = 1, .ids = storage.get(), .tag = tag_};
    pattern.low = std::numeric_limits<std::uint64_t>::max();
    for (std::size_t index = 0; index < count; ++index) {
      storage.get()[index] = addresses_[index];
      pattern.low = std::min(pattern.low, addresses_[index]);
      pattern.high = std::max(pattern.high, addresses_[index] + lengths_[index]);
    }
    if (!uniform) {
      std::uint64_t* marks = storage.get() + count;
      marks[0] = 0;
      for (std::size_t index = 0; index < count; ++index) marks[index + 1] = marks[index] + lengths_[index];
      pattern.marks = marks;
    }
    pattern.storage = storage;
    target_.append(std::move(pattern));
  }
  addresses_.clear();
  lengths_.clear();
}

}  // namespace crossdock
