#include "engine/ep/affinity.h"

#include <charconv>

#include "engine/os/text_file.h"

namespace crossdock::ep {

cpu_set_t cores_within(const cpu_set_t& allowed, std::string_view mask) {
  cpu_set_t near{};
  std::size_t core = 0;
  for (std::size_t at = mask.size(); at > 0; --at) {
    unsigned digit = 0;
    if (std::from_chars(&mask[at - 1], &mask[at - 1] + 1, digit, 16).ec != std::errc{}) continue;
    for (unsigned bit = 0; bit < 4; ++bit, ++core) {
      if ((digit >> bit & 1) != 0 && CPU_ISSET(core, &allowed)) CPU_SET(core, &near);
    }
  }
  return CPU_COUNT(&near) > 0 ? near : allowed;
}

void run_near_pci_device(const std::string& address) {
  cpu_set_t allowed{};
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  std::string mask;
  os::open_text("/sys/bus/pci/devices/" + address + "/local_cpus") >> mask;
  const cpu_set_t near = cores_within(allowed, mask);
  sched_setaffinity(0, sizeof near, &near);
}

}  // namespace crossdock::ep
