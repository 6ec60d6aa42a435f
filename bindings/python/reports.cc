// Converts the engine's statistics and its description of the machine into dicts.

#include <pybind11/stl.h>

#include <cmath>

#include "bindings/python/convert.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "crossdock/info.h"
#include "crossdock/limits.h"

namespace crossdock::python {
namespace {

using namespace py::literals;

py::dict row(const TransportInfo& transport) {
  return py::dict("name"_a = transport.name, "usable"_a = transport.usable, "detail"_a = text_of(transport.detail));
}

py::dict row(const GpuInfo& gpu) {
  return py::dict("index"_a = gpu.index, "name"_a = gpu.name, "uuid"_a = gpu.uuid, "memory_bytes"_a = gpu.memory_bytes,
                  "sms"_a = gpu.sms, "pci_address"_a = gpu.pci_address);
}

py::dict row(const NicInfo& nic) {
  return py::dict("name"_a = text_of(nic.name), "address"_a = nic.address, "speed_mbps"_a = nic.speed_mbps,
                  "default"_a = nic.is_default);
}

py::dict row(const RdmaPortInfo& port) {
  return py::dict("name"_a = text_of(port.name), "link_layer"_a = text_of(port.link_layer),
                  "speed_mbps"_a = port.speed_mbps, "gid_index"_a = port.gid_index, "gid"_a = port.gid,
                  "traffic_class"_a = port.traffic_class, "usable"_a = port.usable, "detail"_a = text_of(port.detail));
}

py::dict row(const SettingInfo& setting) {
  return py::dict("name"_a = setting.name, "variable"_a = setting.variable, "type"_a = setting.type,
                  "default"_a = setting.default_value, "value"_a = text_of(setting.value), "help"_a = setting.help,
                  "site"_a = text_of(setting.site));
}

template <class Item>
py::list rows(const std::vector<Item>& items) {
  py::list all;
  for (const Item& item : items) all.append(row(item));
  return all;
}

py::dict row(const Stats::Traffic& traffic) {
  return py::dict("bytes_written"_a = traffic.bytes_written, "bytes_read"_a = traffic.bytes_read);
}

py::dict row(const Stats::Latency& latency) {
  const py::dict buckets;
  for (std::size_t index = 0; index < latency.buckets.size(); ++index) {
    const double bound = index < Stats::Latency::kBounds ? static_cast<double>(2U << index) / 1e6 : HUGE_VAL;
    buckets[py::float_(bound)] = latency.buckets[index];
  }
  return py::dict("buckets"_a = buckets, "seconds"_a = static_cast<double>(latency.nanoseconds) / 1e9);
}

py::dict row(const Stats::Transport& transport) {
  const py::dict latency;
  for (std::size_t index = 0; index < transport.latency.size(); ++index) {
    const Stats::Latency& found = transport.latency[index];
    if (found.nanoseconds > 0) latency[Stats::Transport::kOperations[index]] = row(found);
  }
  const py::dict failures;
  for (const auto& [fault, count] : transport.failures) failures[class_of(fault).attr("__name__")] = count;
  return py::dict(
      **row(static_cast<const Stats::Traffic&>(transport)), "latency"_a = latency, "failures"_a = failures,
      "failovers"_a = transport.failovers,
      "route_cache"_a = py::dict("hits"_a = transport.route_cache.hits, "misses"_a = transport.route_cache.misses),
      "compression"_a =
          py::dict("bytes"_a = transport.compression.bytes, "saved_bytes"_a = transport.compression.saved_bytes));
}

template <class Counts>
py::dict by_name(const std::map<std::string, Counts, std::less<>>& all) {
  const py::dict named;
  for (const auto& [name, counts] : all) named[text_of(name)] = row(counts);
  return named;
}

py::list stats_of_all() {
  py::list all;
  for (const Stats& stats : without_gil(all_stats)) all.append(dict_of(stats));
  return all;
}

py::dict machine_info() {
  const Info found = without_gil(info);
  run_deferred();
  const py::dict bounds(
      "segments"_a = limits::kSegments, "axes"_a = limits::kAxes, "grid_points"_a = limits::kGridPoints,
      "notification_bytes"_a = limits::kNotificationBytes, "queued_notifications"_a = limits::kQueuedNotifications,
      "queued_notification_bytes"_a = limits::kQueuedNotificationBytes, "connections"_a = limits::kConnections,
      "handshakes"_a = limits::kHandshakes, "tickets"_a = limits::kTickets, "name_bytes"_a = limits::kNameBytes);
  return py::dict("transports"_a = rows(found.transports), "gpus"_a = rows(found.gpus), "nics"_a = rows(found.nics),
                  "rdma_ports"_a = rows(found.rdma_ports), "settings"_a = rows(found.settings), "limits"_a = bounds);
}

}  // namespace

py::dict dict_of(const Stats& stats) {
  const Stats::Transfers& counts = stats.transfers;
  const Stats::Cache& cache = stats.registration_cache;
  return py::dict("name"_a = text_of(stats.name), "address"_a = stats.address,
                  "transfers"_a = py::dict("started"_a = counts.started, "succeeded"_a = counts.succeeded,
                                           "failed"_a = counts.failed, "active"_a = counts.active),
                  "transports"_a = by_name(stats.transports), "rdma_ports"_a = by_name(stats.rdma_ports),
                  "registration_cache"_a =
                      py::dict("hits"_a = cache.hits, "misses"_a = cache.misses, "evictions"_a = cache.evictions,
                               "entries"_a = cache.entries, "bytes"_a = cache.bytes),
                  "peers"_a = stats.peers, "connections"_a = stats.connections, "regions"_a = stats.regions,
                  "tickets"_a = stats.tickets, "mappings"_a = stats.mappings,
                  "queued_notifications"_a = stats.queued_notifications, "reconnects"_a = stats.reconnects,
                  "failovers"_a = stats.failovers);
}

void define_reports(py::module_& module) {
  module.def("all_stats", stats_of_all);
  module.def("info", machine_info,
             "Returns this machine's transports, GPUs and NICs, and the settings and limits. Starts the CUDA driver.");
}

}  // namespace crossdock::python
