#pragma once

// Shared memory files, and memory mappings.

#include <cstdint>

#include "engine/os/fd.h"

namespace crossdock::os {

/// Makes a memfd whose size is sealed. The file has no name, so a crash leaves nothing behind.
Fd make_shared_file(const char* label, std::uint64_t size);

/// Returns a new descriptor through which the file can only be read.
Fd read_only_copy(const Fd& file);

/// Stops the file from being mapped for writing again. Does nothing where the kernel can't.
void forbid_new_writers(const Fd& file);

/// Owns mapped memory.
class Mapping {
 public:
  /// Maps private, zeroed memory.
  explicit Mapping(std::uint64_t size);
  /// Maps a shared file. Throws unless the file has `size` bytes and can never shrink, so that a peer's file can't
  /// cause SIGBUS.
  Mapping(const Fd& file, std::uint64_t size, bool writable);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  char* data() const { return data_; }
  std::uint64_t size() const { return size_; }

  /// Backs all of `file` with memory now, in huge pages where the kernel allows. Throws if memory is short.
  void commit(const Fd& file) const;
  /// Fills page tables ahead of use.
  void prefault(std::uint64_t offset, std::uint64_t length) const;
  /// Frees whole pages of a shared file, in every process that maps them. They read as zeros afterwards.
  void discard(std::uint64_t offset, std::uint64_t length) const;
  /// Leaves the mapping out of a forked child's address space.
  void exclude_from_fork() const;
  /// Makes this process's own stores fault.
  void forbid_stores() const;

 private:
  void map(int protection, int flags, int file);

  char* data_ = nullptr;
  std::uint64_t size_;
  bool writable_ = true;
  ForkGuard fork_guard_;
};

}  // namespace crossdock::os
