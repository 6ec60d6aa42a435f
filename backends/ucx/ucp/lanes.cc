#include "backends/ucx/ucp/lanes.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "backends/ucx/ucp/context.h"
#include "crossdock/error.h"

namespace crossdock {
namespace {

/// Returns the lines that one of UCP's functions prints about the object.
template <class Handle>
std::vector<std::string> printed_lines(void (*print)(Handle, std::FILE*), Handle object) {
  char* printed = nullptr;
  std::size_t length = 0;
  std::FILE* file = open_memstream(&printed, &length);
  if (!file) throw std::bad_alloc();
  print(object, file);
  const bool complete = std::fclose(file) == 0;
  const std::unique_ptr<char, decltype(&std::free)> owned(printed, std::free);

  std::vector<std::string> lines;
  std::istringstream text(complete ? printed : "");
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

}  // namespace

// UCP reports its devices only as printed text, in lines such as "#  resource 1 :  md 1 dev 1 flags -- tcp/eth0".
std::vector<UcpLane> resources_of(ucp_context_h context) {
  std::vector<UcpLane> resources;
  for (const std::string& line : printed_lines(ucp_context_print_info, context)) {
    const std::string name = line.substr(line.rfind(' ') + 1);
    const std::size_t slash = name.find('/');
    if (line.find(" resource ") == std::string::npos || slash == std::string::npos) continue;
    resources.push_back({name.substr(0, slash), name.substr(slash + 1)});
  }
  if (resources.empty()) throw Error(Fault::no_route, "this version of UCX doesn't tell which devices it would use");
  return resources;
}

std::set<UcpLane> lanes_of(ucp_ep_h endpoint) {
  std::set<UcpLane> lanes;
#if UCP_API_VERSION >= UCP_VERSION(1, 14)
  std::array<ucp_transport_entry_t, 64> entries{};
  ucp_ep_attr_t attributes{.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                           .transports = {entries.data(), entries.size(), sizeof entries[0]}};
  check(ucp_ep_query(endpoint, &attributes), "tell its transports");
  for (const ucp_transport_entry_t& entry : std::span(entries).first(attributes.transports.num_entries)) {
    lanes.insert({entry.transport_name, entry.device_name});
  }
#else
  // Older versions only print the lanes, in lines such as "#  lane[0]:  1:tcp/eth0.0 md[1]  -> md[1]/tcp am".
  for (const std::string& line : printed_lines(ucp_ep_print_info, endpoint)) {
    const std::size_t slash = line.find('/');
    if (line.find(" lane[") == std::string::npos || slash == std::string::npos) continue;
    const std::size_t start = line.rfind(':', slash) + 1;
    const std::size_t end = line.rfind('.', line.find(' ', slash));
    lanes.insert({line.substr(start, slash - start), line.substr(slash + 1, end - slash - 1)});
  }
#endif
  return lanes;
}

}  // namespace crossdock
