#pragma once

// What the Python classes hold, and the functions that define them.

#include <pybind11/pybind11.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "bindings/python/boxed.h"
#include "bindings/python/tensors.h"
#include "crossdock/endpoint.h"

namespace crossdock::python {

namespace py = pybind11;

/// Shared by an Endpoint and all that came from it, so that it isn't collected, and so closed, while they are in use.
using EndpointRef = std::shared_ptr<Endpoint>;

struct PySpan : Boxable {
  /// Some bytes of the same memory.
  PySpan with(Span part) const { return {{}, std::move(part), endpoint, origin}; }

  Span value;
  EndpointRef endpoint;
  std::shared_ptr<const Origin> origin;  ///< Null unless it is from a registered tensor.
};

struct PyRemoteSpan : Boxable {
  /// Some bytes of the same ticket.
  PyRemoteSpan with(RemoteSpan part) const { return {{}, std::move(part), endpoint}; }

  RemoteSpan value;
  EndpointRef endpoint;
  /// The owner's, unchecked; empty for a span that was cut. A Remote's is unset until a transfer needs it.
  mutable std::optional<std::string> description{std::in_place};
};

struct PyTransfer : Boxable {
  PyTransfer(Transfer made, EndpointRef owner) : value(std::move(made)), endpoint(std::move(owner)) {}

  Transfer value;
  EndpointRef endpoint;
};

struct PyRegion : PySpan {
  PyRegion(Region made, EndpointRef owner, std::shared_ptr<const Origin> tensor = {})
      : PySpan{{}, std::move(made), std::move(owner), std::move(tensor)} {}
  Region region() const { return Region(value.sources().front()); }
};

struct PyRemote : PyRemoteSpan {
  PyRemote(Remote made, EndpointRef owner) : PyRemoteSpan{{}, std::move(made), std::move(owner), std::nullopt} {}
  Remote remote() const { return Remote(value.sources().front()); }
};

struct PyPeer : Peer, Boxable {};
struct PyNotification : Notification, Boxable {};

void define_errors(py::module_& module);
void define_spans(py::module_& module);
void define_transfers(py::module_& module);
void define_endpoint(py::module_& module);
void define_reports(py::module_& module);
void define_experts(py::module_& module);

py::handle class_of(Fault fault);
py::object exception_of(const Error& error);
/// Closes at the end of a `with` block. If the block raised, a failure to close is a note on that exception.
void close_on_exit(const py::args& raised, const std::function<void()>& close);
py::dict dict_of(const Stats& stats);
/// Cancels it if the time runs out, or at Ctrl-C.
py::object wait_for_result(const Transfer& transfer, const py::handle& timeout);
std::vector<Transfer> transfers_of(const py::handle& transfers);

}  // namespace crossdock::python
