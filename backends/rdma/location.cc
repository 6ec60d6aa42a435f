#include "backends/rdma/location.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <map>
#include <sstream>

#include "engine/os/clock.h"
#include "engine/os/system.h"
#include "engine/os/text_file.h"

namespace crossdock {
namespace {

constexpr int kAdvicePopulateWrite = 23;  // MADV_POPULATE_WRITE, of Linux 5.14.

// To write that file, the kernel walks the page tables of all lower mappings. So a small bare tensor, which is
// registered anew for each transfer, goes without an answer if the file has lately taken over a twentieth of the time.
int node_by_numa_maps(const Buffer& buffer) {
  constexpr std::uint64_t kWorthAnyCost = 256 << 20;
  static std::atomic<Instant> next_cheap_read;
  const Instant began = Clock::now();
  if (began < next_cheap_read.load() && !buffer.storage && buffer.size < kWorthAnyCost) return -1;
  std::ifstream lines = os::open_text("/proc/self/numa_maps");
  const int node = node_in_numa_maps(lines, buffer.base, buffer.size);
  next_cheap_read = began + 20 * (Clock::now() - began);
  return node;
}

}  // namespace

// A line has the start of a mapping, and later a word such as N1=512 for each node that has some of its pages.
int node_in_numa_maps(std::istream& lines, std::uint64_t address, std::uint64_t size) {
  std::vector<std::string> overlapping;
  for (std::string line; std::getline(lines, line);) {
    std::uint64_t start = 0;
    std::from_chars(line.data(), line.data() + line.size(), start, 16);
    if (start >= address + size) break;
    if (start <= address) overlapping.clear();
    overlapping.push_back(std::move(line));
  }
  std::map<int, std::uint64_t> pages_by_node;
  std::uint64_t total = 0;
  for (const std::string& line : overlapping) {
    std::istringstream words(line);
    for (std::string word; words >> word;) {
      if (word[0] != 'N' || word.find('=') == std::string::npos) continue;
      const auto pages = os::leading_number<std::uint64_t>(word.substr(word.find('=') + 1));
      pages_by_node[os::leading_number<int>(word.substr(1))] += pages;
      total += pages;
    }
  }
  for (const auto& [node, pages] : pages_by_node) {
    if (8 * pages > 7 * total) return node;
  }
  return -1;
}

Location Location::of_device(const std::filesystem::path& pci) {
  Location location{pci};
  const std::string node = pci.empty() ? "" : os::first_line(pci / "numa_node");
  std::from_chars(node.data(), node.data() + node.size(), location.node);
  return location;
}

Location Location::of_host_memory(const Buffer& buffer) {
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  std::array<std::uint64_t, 16> pages{};
  std::array<int, pages.size()> nodes{};
  for (std::size_t index = 0; index < pages.size(); ++index) {
    pages[index] = (buffer.base + buffer.size / pages.size() * index) / page * page;
    // A page that was never written is on no node. This places it where registering would, and changes no byte.
    if (!buffer.read_only) madvise(os::pointer(pages[index]), page, kAdvicePopulateWrite);
  }
  // With no target nodes, move_pages only reports where the pages are. Docker's default filter forbids even that.
  if (syscall(SYS_move_pages, 0, pages.size(), pages.data(), nullptr, nodes.data(), 0) != 0)
    return {.node = node_by_numa_maps(buffer)};
  return {.node = std::ranges::count(nodes, nodes[0]) == std::ssize(nodes) ? std::max(nodes[0], -1) : -1};
}

// A device's path in sysfs runs from the host bridge (pci0000:00) through a root port, and then through two ports of
// each switch.
PciDistance distance_between(const Location& memory, const Location& nic) {
  const auto [ours, theirs] = std::mismatch(memory.pci.begin(), memory.pci.end(), nic.pci.begin(), nic.pci.end());
  const auto bridge = std::find_if(memory.pci.begin(), ours, [](const auto& part) {
    return part.native().starts_with("pci") && part.native().find(':') != std::string::npos;
  });
  const auto shared = std::distance(bridge, ours);
  if (shared >= 2) {
    const bool adjacent = std::distance(ours, memory.pci.end()) <= 2 && std::distance(theirs, nic.pci.end()) <= 2;
    return adjacent ? PciDistance::one_switch : PciDistance::several_switches;
  }
  // A virtual machine may put the devices of all its nodes under one host bridge.
  if (memory.node >= 0 && nic.node >= 0 && memory.node != nic.node) return PciDistance::far;
  return shared == 1 ? PciDistance::root_complex : PciDistance::numa_node;
}

}  // namespace crossdock
