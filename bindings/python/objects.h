#pragma once

// The C++ values inside the Python classes, and the functions that define those classes.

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

/// A reference to the Python Endpoint. Every span and transfer has one, so that the endpoint isn't collected, and
/// thereby closed, while they are in use. Unlike a shared_ptr, it is counted without an atomic instruction.
using EndpointRef = py::object;

struct PySpan : Boxable {
  /// Returns a span of the same memory. `select` makes its bytes in place, since moving a Span is not cheap.
  template <class Select>
  PySpan derive(const Select& select) const {
    return {{}, select(), endpoint, registered};
  }

  Span value;
  EndpointRef endpoint;
  std::shared_ptr<const RegisteredTensor> registered;  ///< Null unless the span comes from a registered tensor.
};

struct PyRemoteSpan : Boxable {
  /// Returns a span of the same ticket. `select` makes its bytes in place.
  template <class Select>
  PyRemoteSpan derive(const Select& select) const {
    return {{}, select(), endpoint};
  }

  RemoteSpan value;
  EndpointRef endpoint;
  /// The owner's description of the tensors, not yet validated. It is empty for a part of a span. For a whole Remote,
  /// it is unset until a transfer needs it.
  mutable std::optional<std::string> description{std::in_place};
};

struct PyTransfer : Boxable {
  PyTransfer(Transfer made, EndpointRef owner) : value(std::move(made)), endpoint(std::move(owner)) {}

  Transfer value;
  EndpointRef endpoint;
};

struct PyRegion : PySpan {
  PyRegion(Region made, EndpointRef owner, std::shared_ptr<const RegisteredTensor> tensor = {})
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
void define_peers(py::module_& module);
void define_spans(py::module_& module);
void define_transfers(py::module_& module);
void define_endpoint(py::module_& module);
void define_device_channel(py::module_& module);
void define_distributed(py::module_& module);
void define_reports(py::module_& module);
void define_experts(py::module_& module);
void define_expert_kernels(py::module_& module);

py::handle class_of(Fault fault);
py::object exception_of(const Error& error);
/// Calls `close` at the end of a `with` block. If the block raised, a failure to close is added to that exception's
/// `__notes__`.
void close_on_exit(const py::args& raised, const std::function<void()>& close);
/// Throws TypeError unless the object is a crossdock.Endpoint.
Endpoint& native_endpoint(const py::handle& endpoint);
py::dict dict_of(const Stats& stats);
/// Waits for the transfer and returns its result. A timeout or Ctrl-C cancels the transfer.
py::object wait_for_result(const Transfer& transfer, const py::handle& timeout);
/// Accepts one Transfer, or an iterable of them.
std::vector<Transfer> transfers_of(const py::handle& transfers);

}  // namespace crossdock::python
