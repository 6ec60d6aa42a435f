// Defines the native half of crossdock.device.DeviceChannel, and the numbers that Triton's calls need.

#include "crossdock/device_channel.h"

#include <cstddef>

#include "bindings/python/convert.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"

namespace crossdock::python {
namespace {

class PyDeviceChannel {
 public:
  PyDeviceChannel(const py::object& endpoint, const PyRegion& buffer, const py::handle& signals,
                  const py::handle& queue_depth, const py::handle& timeout)
      : endpoint_(endpoint) {
    require_in_place(buffer.registered.get());
    DeviceChannelOptions options{.signals = count_of(signals, "signals")};
    if (!queue_depth.is_none()) options.queue_depth = count_of(queue_depth, "queue_depth");
    if (!timeout.is_none()) options.timeout = timeout_of(timeout);
    Endpoint& native = native_endpoint(endpoint);
    const Region region = buffer.region();
    channel_ = without_gil([&] { return std::make_unique<DeviceChannel>(native, region, options); });
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): only for want of memory
  ~PyDeviceChannel() {
    without_gil([this] { channel_.reset(); });
    run_deferred();
  }
  PyDeviceChannel(const PyDeviceChannel&) = delete;
  PyDeviceChannel& operator=(const PyDeviceChannel&) = delete;

  py::bytes signals_ticket() const { return channel_->signals_ticket(); }
  PyRegion state() const { return {channel_->state_region(), endpoint_}; }
  void expect_kernel() const { std::ignore = channel_->handle(); }
  std::string path(const py::handle& peer) const { return channel_->path(count_of(peer, "peer")); }

  std::uint32_t add_peer(const py::handle& ticket, const py::handle& signals_ticket, bool force_proxy) {
    const std::string memory = bytes_of(ticket, "a ticket");
    const std::string signals = bytes_of(signals_ticket, "a ticket");
    return interruptibly([&] { return channel_->add_peer(memory, signals, force_proxy); });
  }

  void check() {
    interruptibly([this] { channel_->check(); });
  }

  void close() {
    close_and_release([this] { channel_->close(); });
  }

 private:
  /// A number that doesn't fit becomes the largest, which is out of range or as good as no limit.
  static std::uint32_t count_of(const py::handle& value, const char* what) {
    return static_cast<std::uint32_t>(std::min<std::uint64_t>(unsigned_of(value, what), UINT32_MAX));
  }

  EndpointRef endpoint_;
  std::unique_ptr<DeviceChannel> channel_;
};

/// Offsets in bytes, and the other constants of device_state.h.
py::dict device_protocol_numbers() {
  using namespace device::protocol;
  py::dict numbers;
#define CROSSDOCK_OFFSET(Struct, field) numbers[#Struct "." #field] = offsetof(Struct, field)
#define CROSSDOCK_REFUSAL(name) numbers["Refusal." #name] = static_cast<int>(Refusal::name)
  CROSSDOCK_OFFSET(State, failed);
  CROSSDOCK_OFFSET(State, peer_count);
  CROSSDOCK_OFFSET(State, source);
  CROSSDOCK_OFFSET(State, source_bytes);
  CROSSDOCK_OFFSET(State, timeout);
  CROSSDOCK_OFFSET(State, signal_count);
  CROSSDOCK_OFFSET(State, mapped_signals);
  CROSSDOCK_OFFSET(State, counted_signals);
  CROSSDOCK_OFFSET(State, host);
  CROSSDOCK_OFFSET(State, queue.words);
  CROSSDOCK_OFFSET(State, queue.capacity);
  CROSSDOCK_OFFSET(State, producers.reserved);
  CROSSDOCK_OFFSET(State, producers.seen_taken);
  CROSSDOCK_OFFSET(State, peers);
  CROSSDOCK_OFFSET(PeerEntry, memory);
  CROSSDOCK_OFFSET(PeerEntry, signals);
  CROSSDOCK_OFFSET(PeerEntry, nbytes);
  CROSSDOCK_OFFSET(PeerEntry, signal_count);
  CROSSDOCK_OFFSET(PeerEntry, closed);
  CROSSDOCK_OFFSET(PeerEntry, inside);
  CROSSDOCK_OFFSET(HostWords, taken);
  CROSSDOCK_OFFSET(HostWords, completed);
  CROSSDOCK_OFFSET(HostWords, stopping);
  CROSSDOCK_OFFSET(HostWords, report.refusal);
  CROSSDOCK_OFFSET(HostWords, report.subject);
  CROSSDOCK_OFFSET(HostWords, report.first);
  CROSSDOCK_OFFSET(HostWords, report.second);
  CROSSDOCK_REFUSAL(bad_peer);
  CROSSDOCK_REFUSAL(bad_source);
  CROSSDOCK_REFUSAL(bad_target);
  CROSSDOCK_REFUSAL(bad_peer_signal);
  CROSSDOCK_REFUSAL(bad_own_signal);
  CROSSDOCK_REFUSAL(peer_gone);
  CROSSDOCK_REFUSAL(queue_full);
  CROSSDOCK_REFUSAL(wait_timeout);
  CROSSDOCK_REFUSAL(flush_timeout);
#undef CROSSDOCK_OFFSET
#undef CROSSDOCK_REFUSAL
  numbers["sizeof(PeerEntry)"] = sizeof(PeerEntry);
  numbers["kMaxAdd"] = kMaxAdd;
  numbers["Command.kOffsetBits"] = device::Command::kOffsetBits;
  return numbers;
}

}  // namespace

void define_device_channel(py::module_& module) {
  py::class_<PyDeviceChannel>(module, "DeviceChannel")
      .def(py::init<const py::object&, const PyRegion&, const py::handle&, const py::handle&, const py::handle&>())
      .def("signals_ticket", &PyDeviceChannel::signals_ticket)
      .def("state", &PyDeviceChannel::state)
      .def("expect_kernel", &PyDeviceChannel::expect_kernel)
      .def("add_peer", &PyDeviceChannel::add_peer)
      .def("path", &PyDeviceChannel::path)
      .def("check", &PyDeviceChannel::check)
      .def("close", &PyDeviceChannel::close);
  module.attr("DEVICE_PROTOCOL") = device_protocol_numbers();
}

}  // namespace crossdock::python
