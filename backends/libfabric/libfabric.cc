#include "backends/libfabric/libfabric.h"

#include <atomic>

#include "backends/libfabric/nic.h"
#include "backends/rdma/topology.h"
#include "engine/os/environment.h"
#include "engine/os/fabrics.h"
#include "engine/os/interfaces.h"
#include "engine/os/log.h"
#include "engine/os/module.h"
#include "engine/os/signal_handlers.h"
#include "engine/os/text.h"
#include "engine/rdma/nic_backend.h"

namespace crossdock {
namespace libfabric {
namespace {

// Set once libfabric has been started. A forked child would inherit its open devices and its locks, but not its
// threads.
std::atomic<const os::ForkGuard*> started_in = nullptr;

const Library& load_library() {
  static const Library* const library = [] {
    // Distributions link libfabric to Intel's PSM, which would take these signals over.
    const os::SignalHandlerGuard guard{SIGINT, SIGILL, SIGABRT, SIGBUS, SIGSEGV, SIGTERM};
    try {
      return reinterpret_cast<decltype(&crossdock_libfabric)>(os::module_entry(kModule, "crossdock_libfabric"))();
    } catch (const std::runtime_error& error) {
      throw Error(Fault::no_route, fmt::format("{}; install libfabric 1.17 or later", error.what()));
    }
  }();
  return *library;
}

/// Returns the name of the machine's fabric that only libfabric drives, or nothing.
std::string_view fabric_of_machine() {
  const std::string_view chosen = os::environment_variable("FI_PROVIDER");
  if (chosen == "tcp" || chosen == "net" || chosen == "tcp,net") return {};
  const os::Fabrics fabrics = os::Fabrics::find();
  return fabrics.efa ? "EFA" : fabrics.slingshot ? "Slingshot" : "";
}

std::string why_it_cannot_start() {
  if (!os::has_module(kModule)) {
    return "crossdock was built without libfabric; install its headers (libfabric-dev), and then crossdock again";
  }
  const os::ForkGuard* process = started_in;
  return process && process->inherited() ? "libfabric was started before this process was forked" : "";
}

struct OpenedDevices {
  Provider provider;
  std::vector<std::shared_ptr<Device>> devices;
};

// Where there is a fabric, `tcp` is no fallback, because the transport would then outrank the encrypted one.
OpenedDevices open_devices(const std::string& host) {
  if (const std::string reason = why_it_cannot_start(); !reason.empty()) throw Error(Fault::no_route, reason);
  const Library& library = load_library();
  static const os::ForkGuard process;
  started_in = &process;

  const std::string_view fabric = fabric_of_machine();
  for (const Provider provider : {Provider::efa, Provider::cxi, Provider::tcp}) {
    if (provider == Provider::tcp && !fabric.empty()) break;
    if (auto devices = library.open(provider, host); !devices.empty()) return {provider, std::move(devices)};
  }
  if (!fabric.empty()) {
    throw Error(Fault::no_route, fmt::format("libfabric {} finds no NIC of {}; install the vendor's build of it, and "
                                             "give a container the devices",
                                             library.version(), fabric));
  }
  const std::vector<std::string> offered = library.offered_providers();
  if (offered.empty()) throw Error(Fault::no_route, "libfabric has no provider that reads and writes here");
  throw Error(Fault::no_route,
              fmt::format("libfabric offers {}, which can't fence: writes may land after their key is closed, and only "
                          "efa, cxi and tcp (net in 1.17) safely stop them when their endpoint is closed",
                          fmt::join(offered, ", ")));
}

// Traffic must not fall to TCP in silence on a machine that has a fabric.
OpenedDevices open_devices_or_warn(const Settings& settings, const std::string& host) {
  const std::string_view fabric = fabric_of_machine();
  if (settings.asks_for("libfabric")) return open_devices(host);
  if (fabric.empty()) {
    throw Error(Fault::no_route, "without EFA or Slingshot it only uses sockets, so `transports` must name it");
  }
  try {
    return open_devices(host);
  } catch (const Error& error) {
    const std::string reason = fmt::format(
        "this machine has {}, but {}. If NCCL has the plugin aws-ofi-nccl, GPU memory can use the fabric with "
        "CROSSDOCK_TRANSPORTS=cuda_ipc,shm,nccl,tcp",
        fabric, error.what());
    static std::atomic_flag warned;
    if (!warned.test_and_set()) log(LogLevel::warning, "libfabric can't be used: " + reason);
    throw Error(Fault::no_route, reason);
  }
}

NicAddress address_of(Provider provider, const Device& device, const std::string& host) {
  if (provider != Provider::tcp) return {device.info().name, static_cast<std::uint8_t>(provider)};
  // An endpoint on IPv6 can't reach one on IPv4, so it counts as another family.
  const bool ipv6 = host.find(':') != std::string::npos;
  return {"tcp/" + device.info().name, static_cast<std::uint8_t>(static_cast<int>(provider) + (ipv6 ? 1 : 0))};
}

std::filesystem::path pci_folder_of(const Device& device) {
  std::error_code absent;
  const std::string& address = device.info().pci_address;
  return address.empty() ? "" : std::filesystem::canonical("/sys/bus/pci/devices/" + address, absent);
}

}  // namespace
}  // namespace libfabric

// `make_libfabric` finds the reason by itself, since it may have to warn of it.
std::string libfabric_unavailable_reason(const Settings& /*settings*/, bool thorough) {
  if (!thorough) return {};
  if (std::string reason = libfabric::why_it_cannot_start(); !reason.empty()) return reason;
  try {
    libfabric::load_library();
    if (!libfabric::fabric_of_machine().empty()) libfabric::open_devices("");
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

bool libfabric_only_sockets(const Settings& /*settings*/) { return libfabric::fabric_of_machine().empty(); }

std::unique_ptr<Backend> make_libfabric(const BackendContext& context) {
  const auto listen = os::Address::parse(context.settings.listen, false);
  const std::string host = listen.is_wildcard() ? os::default_host(!listen.is_ipv6()) : listen.host();
  auto [provider, devices] = libfabric::open_devices_or_warn(context.settings, host);
  devices.resize(std::min(devices.size(), kMaxNics));

  const auto threads = std::make_shared<os::Executor>("crossdock-ofi", static_cast<unsigned>(context.settings.threads));
  std::vector<Port> ports;
  std::vector<std::filesystem::path> folders;
  for (const auto& device : devices) {
    ports.push_back({libfabric::make_nic(device, threads), libfabric::address_of(provider, *device, host),
                     device->info().bytes_per_second});
    folders.push_back(libfabric::pci_folder_of(*device));
  }
  return make_nic_backend("libfabric", context, std::move(ports), distances_to_nics(folders));
}

}  // namespace crossdock
