#include "backends/rdma/verbs/fork.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

#include "engine/os/system.h"

namespace crossdock::verbs {
namespace {

struct VerbsDescriptors {
  std::mutex mutex;
  /// For each descriptor, how the lines of its mappings end in /proc/self/maps. It is empty if there are none.
  std::map<int, std::string> line_ends;
};

// The set is never destroyed, because engine threads may outlive static destructors.
VerbsDescriptors& verbs_descriptors() {
  static auto* const all = new VerbsDescriptors;
  return *all;
}

// libibverbs doesn't say what a provider has mapped, so the kernel is asked. Each mapping is replaced with zeros, and
// not removed, because it may belong to another library whose exit handler will touch it. This uses stdio, whose locks
// glibc resets in a child.
void replace_device_mappings(const VerbsDescriptors& all) {
  std::FILE* maps = std::fopen("/proc/self/maps", "re");
  if (!maps) return;
  char* line = nullptr;
  for (std::size_t capacity = 0; getline(&line, &capacity, maps) > 0;) {
    const auto names_device = [text = std::string_view(line)](const auto& entry) {
      return !entry.second.empty() && text.ends_with(entry.second);
    };
    if (std::ranges::none_of(all.line_ends, names_device)) continue;
    char* dash = nullptr;
    const std::uint64_t start = std::strtoull(line, &dash, 16);
    const std::uint64_t end = std::strtoull(dash + 1, nullptr, 16);
    constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    if (mmap(os::pointer(start), end - start, PROT_READ | PROT_WRITE, kFlags, -1, 0) == MAP_FAILED) break;
  }
  std::free(line);
  std::fclose(maps);
}

void release_in_child() {
  VerbsDescriptors& all = verbs_descriptors();
  if (!all.line_ends.empty()) replace_device_mappings(all);
  for (const auto& [descriptor, line_end] : all.line_ends) close(descriptor);
  all.line_ends.clear();
  all.mutex.unlock();
}

__attribute__((constructor)) void handle_forks() {
  pthread_atfork([] { verbs_descriptors().mutex.lock(); }, [] { verbs_descriptors().mutex.unlock(); },
                 release_in_child);
}

}  // namespace

ClosedInChild::ClosedInChild(int descriptor, std::string_view device_file) : descriptor_(descriptor) {
  VerbsDescriptors& all = verbs_descriptors();
  const std::scoped_lock lock(all.mutex);
  all.line_ends[descriptor] = device_file.empty() ? "" : "/dev/infiniband/" + std::string(device_file) + '\n';
}

ClosedInChild::~ClosedInChild() {
  VerbsDescriptors& all = verbs_descriptors();
  const std::scoped_lock lock(all.mutex);
  all.line_ends.erase(descriptor_);
}

}  // namespace crossdock::verbs
