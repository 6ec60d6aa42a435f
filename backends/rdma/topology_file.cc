#include "backends/rdma/topology_file.h"

#include <dlfcn.h>

#include <charconv>
#include <memory>
#include <sstream>
#include <vector>

#include "crossdock/error.h"
#include "engine/os/log.h"
#include "engine/os/setting_text.h"
#include "engine/os/site_settings.h"
#include "engine/os/text.h"
#include "engine/os/text_file.h"

namespace crossdock {
namespace {

constexpr const char* kDefaultTopologyFile = "/var/run/nvidia-topologyd/virtualTopology.xml";

/// Turns the elements `cpu` and `pci` into paths of the form that sysfs has, and passes over all others.
struct PciTreeBuilder {
  static void enter(void* self, const char* element, const char** attributes) {
    auto& builder = *static_cast<PciTreeBuilder*>(self);
    const auto attribute = [attributes](std::string_view name) {
      for (const char** pair = attributes; *pair; pair += 2) {
        if (name == pair[0]) return setting_text::lower_case(setting_text::unwrapped(pair[1]));
      }
      return std::string();
    };
    Location location = builder.open.back();
    if (std::string_view(element) == "cpu") {
      const std::string node = attribute("numaid");
      std::from_chars(node.data(), node.data() + node.size(), location.node);
      location.pci = "pci:" + node;
    } else if (const std::string address = attribute("busid"); std::string_view(element) == "pci" && !address.empty()) {
      // In sysfs a device also has the port above it in its path.
      location.pci = location.pci / address / address;
      builder.tree[address] = location;
    }
    builder.open.push_back(std::move(location));
  }
  static void leave(void* self, const char* /*element*/) { static_cast<PciTreeBuilder*>(self)->open.pop_back(); }

  std::vector<Location> open = {Location{"pci:"}};
  PciTree tree;
};

// Expat is loaded by name, so that only the few machines that have such a file need it.
template <class Result, class... Arguments>
Result call_expat(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libexpat.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw Error(Fault::failed, "reading it needs libexpat.so.1; install libexpat1 or expat");
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

PciTree read_topology_file(const std::string& path) {
  std::ostringstream contents;
  if (!(contents << os::open_text(path).rdbuf())) throw Error(Fault::failed, "it is empty, or can't be read");
  const std::string text = contents.str();

  PciTreeBuilder builder;
  const std::shared_ptr<void> parser(call_expat<void*>("XML_ParserCreate", static_cast<const char*>(nullptr)),
                                     [](void* made) { call_expat<void>("XML_ParserFree", made); });
  call_expat<void>("XML_SetUserData", parser.get(), static_cast<void*>(&builder));
  call_expat<void>("XML_SetElementHandler", parser.get(), &PciTreeBuilder::enter, &PciTreeBuilder::leave);
  if (call_expat<int>("XML_Parse", parser.get(), text.c_str(), static_cast<int>(text.size()), 1) != 1) {
    throw Error(
        Fault::failed,
        fmt::format("line {}: {}", call_expat<std::size_t>("XML_GetCurrentLineNumber", parser.get()),
                    call_expat<const char*>("XML_ErrorString", call_expat<int>("XML_GetErrorCode", parser.get()))));
  }
  if (builder.tree.empty()) throw Error(Fault::failed, "it has no element <pci> with a busid");
  return std::move(builder.tree);
}

PciTree site_topology() {
  std::string path = SiteSettings().variable("NCCL_TOPO_FILE").text;
  if (std::error_code absent; path.empty() && std::filesystem::exists(kDefaultTopologyFile, absent))
    path = kDefaultTopologyFile;
  try {
    return path.empty() ? PciTree() : read_topology_file(path);
  } catch (const Error& error) {
    log(LogLevel::warning, fmt::format("NCCL's topology file {} is ignored: {}", printable(path), error.what()));
    return {};
  }
}

}  // namespace crossdock
