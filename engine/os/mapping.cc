#include "engine/os/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <string>

#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/os/text_file.h"

namespace crossdock::os {
namespace {

constexpr std::uint64_t kHugePage = 2 << 20;
// Some C libraries' headers lack these constants. An older kernel refuses them, which only costs speed.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;
constexpr int kSealFutureWrite = 0x10;

std::uint64_t round_up(std::uint64_t size, std::uint64_t unit) { return (size + unit - 1) / unit * unit; }

std::uint64_t whole_pages(std::uint64_t size) {
  return round_up(std::max<std::uint64_t>(size, 1), static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)));
}

std::uint64_t available_memory() {
  std::ifstream lines = open_text("/proc/meminfo");
  for (std::string word; lines >> word;) {
    if (std::uint64_t kib = 0; word == "MemAvailable:" && lines >> kib) return kib * 1024;
  }
  return std::numeric_limits<std::uint64_t>::max();
}

}  // namespace

Fd make_shared_file(const char* label, std::uint64_t size) {
  Fd file(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory");
  if (ftruncate(file.get(), static_cast<off_t>(whole_pages(size))) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw SystemError(fmt::format("create {} bytes of shared memory", group_digits(size)));
  }
  return file;
}

Fd read_only_copy(const Fd& file) {
  return {open(fmt::format("/proc/self/fd/{}", file.get()).c_str(), O_RDONLY | O_CLOEXEC),
          "reopen shared memory for reading"};
}

void forbid_new_writers(const Fd& file) { fcntl(file.get(), F_ADD_SEALS, kSealFutureWrite); }

Mapping::Mapping(std::uint64_t size) : size_(size) {
  map(PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  madvise(data_, size_, MADV_HUGEPAGE);
}

Mapping::Mapping(const Fd& file, std::uint64_t size, bool writable) : size_(size), writable_(writable) {
  struct stat status{};
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &status) != 0 ||
      static_cast<std::uint64_t>(status.st_size) < size) {
    throw Error(Fault::failed, "the peer's shared memory is too small, or could shrink");
  }
  map(writable ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED, file.get());
}

void Mapping::map(int protection, int flags, int file) {
  // Huge pages need an aligned address. So reserve a larger range, map inside it, and unmap the rest.
  const std::uint64_t length = whole_pages(size_);
  const std::uint64_t reserved_bytes = length + kHugePage;
  void* reserved = mmap(nullptr, reserved_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) throw SystemError(fmt::format("map {} bytes", group_digits(size_)));
  const std::uint64_t first = address_of(reserved);
  const std::uint64_t aligned = round_up(first, kHugePage);
  if (mmap(pointer(aligned), length, protection, flags | MAP_FIXED, file, 0) == MAP_FAILED) {
    const int number = errno;
    munmap(reserved, reserved_bytes);
    throw SystemError(fmt::format("map {} bytes", group_digits(size_)), number);
  }
  if (aligned > first) munmap(reserved, aligned - first);
  munmap(pointer(aligned + length), first + reserved_bytes - aligned - length);
  data_ = pointer(aligned);
}

Mapping::~Mapping() {
  if (!fork_guard_.inherited()) munmap(data_, whole_pages(size_));
}

void Mapping::commit(const Fd& file) const {
  // Check first, because the kernel never refuses shared memory when memory is short. It kills a process instead.
  if (const std::uint64_t available = size_ >= kHugePage ? available_memory() : size_; size_ > available) {
    throw Error(Fault::failed, fmt::format("cannot allocate {} bytes: only {} are available", group_digits(size_),
                                           group_digits(available)));
  }
  // MADV_COLLAPSE gives huge pages whatever the system's policy for shared memory, but needs one page to be present.
  for (std::uint64_t at = 0; at + kHugePage <= size_; at += kHugePage) {
    *static_cast<volatile char*>(data_ + at) = 0;
    if (madvise(data_ + at, kHugePage, kCollapse) != 0 && errno == EINVAL) break;
  }
  int result = 0;
  do {
    result = fallocate(file.get(), 0, 0, static_cast<off_t>(whole_pages(size_)));
  } while (result != 0 && errno == EINTR);
  if (result != 0 && errno != EOPNOTSUPP) throw SystemError(fmt::format("allocate {} bytes", group_digits(size_)));
  prefault(0, size_);
}

void Mapping::prefault(std::uint64_t offset, std::uint64_t length) const {
  madvise(data_ + offset, std::min(length, size_ - offset), writable_ ? kPopulateWrite : kPopulateRead);
}

void Mapping::discard(std::uint64_t offset, std::uint64_t length) const {
  const std::uint64_t page = whole_pages(1);
  const std::uint64_t first = round_up(offset, page);
  const std::uint64_t end = (offset + length) / page * page;
  if (first < end) madvise(data_ + first, end - first, MADV_REMOVE);
}

void Mapping::forbid_stores() const {
  if (mprotect(data_, whole_pages(size_), PROT_READ) != 0) throw SystemError("make shared memory read-only");
}

void Mapping::exclude_from_fork() const { madvise(data_, whole_pages(size_), MADV_DONTFORK); }

}  // namespace crossdock::os
