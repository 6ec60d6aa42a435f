#include "engine/os/site_settings.h"

#include <array>

#include "engine/os/environment.h"
#include "engine/os/setting_text.h"
#include "engine/os/text.h"
#include "engine/os/text_file.h"

namespace crossdock {
namespace {

std::string environment_value(const char* name) {
  return std::string(setting_text::unwrapped(os::environment_variable(name)));
}

// Each of these turns a variable's text into a setting's. An empty result means that the site has made no choice.
std::string unless_automatic(const std::string& text) {
  return text == "-1" || setting_text::lower_case(text) == "auto" ? "" : text;
}

// UCX lists whole names. An RDMA device has a port number, and a network interface has none.
std::string ucx_ports(const std::string& text) {
  const bool excludes = text.starts_with('^');
  std::vector<std::string> ports = setting_text::items(text.substr(excludes ? 1 : 0));
  std::erase_if(ports, [](const std::string& name) { return name.find(':') == std::string::npos; });
  return ports.empty() ? "" : fmt::format("{}={}", excludes ? "^" : "", fmt::join(ports, ","));
}

// Both libraries have further values, which all allow relaxed ordering.
std::string only_if_off(const std::string& text) {
  return setting_text::lower_case(text) == "n" || setting_text::flag(text) == false ? "off" : "";
}

struct SiteVariable {
  std::string_view setting;
  const char* name;
  std::string (*translate)(const std::string&) = unless_automatic;
};

constexpr std::array kSiteVariables = {
    SiteVariable{"rdma_devices", "UCX_NET_DEVICES", ucx_ports},
    SiteVariable{"rdma_devices", "NCCL_IB_HCA"},
    SiteVariable{"rdma_gid_index", "UCX_IB_GID_INDEX"},
    SiteVariable{"rdma_gid_index", "NCCL_IB_GID_INDEX"},
    SiteVariable{"rdma_service_level", "UCX_IB_SL"},
    SiteVariable{"rdma_service_level", "NCCL_IB_SL"},
    SiteVariable{"rdma_traffic_class", "UCX_IB_TRAFFIC_CLASS"},
    SiteVariable{"rdma_traffic_class", "NCCL_IB_TC"},
    SiteVariable{"rdma_pkey", "UCX_IB_PKEY"},
    SiteVariable{"rdma_pkey_index", "NCCL_IB_PKEY"},
    SiteVariable{"rdma_relaxed_ordering", "UCX_IB_PCI_RELAXED_ORDERING", only_if_off},
    SiteVariable{"rdma_relaxed_ordering", "NCCL_IB_PCI_RELAXED_ORDERING", only_if_off},
};

}  // namespace

SiteSettings::SiteSettings() {
  const std::string named = environment_value("NCCL_CONF_FILE");
  read_file(named.empty() ? environment_value("HOME") + "/.nccl.conf" : named);
  read_file("/etc/nccl.conf");
}

// As for NCCL, the first value of a variable wins.
void SiteSettings::read_file(const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::ifstream file = os::open_text(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    const std::string_view assignment = std::string_view(line).substr(0, line.find(" #"));
    const std::size_t equals = assignment.find('=');
    const std::string name(setting_text::unwrapped(assignment.substr(0, equals)));
    if (equals == std::string_view::npos || !name.starts_with("NCCL_")) continue;
    const std::string text(setting_text::unwrapped(assignment.substr(equals + 1)));
    from_files_.try_emplace(name, fmt::format("{}={} in {}", name, text, path), text);
  }
}

SiteSettings::Value SiteSettings::variable(const std::string& name) const {
  const std::string text = environment_value(name.c_str());
  const auto in_file = from_files_.find(name);
  return text.empty() && in_file != from_files_.end() ? in_file->second : Value{fmt::format("{}={}", name, text), text};
}

std::vector<SiteSettings::Value> SiteSettings::values_for(std::string_view setting) const {
  std::vector<Value> values;
  for (const SiteVariable& known : kSiteVariables) {
    if (known.setting != setting) continue;
    Value value = variable(known.name);
    value.text = known.translate(value.text);
    if (!value.text.empty()) values.push_back(std::move(value));
  }
  return values;
}

}  // namespace crossdock
