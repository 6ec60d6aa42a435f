#pragma once

// What the Python classes hold, and the functions that define them.

#include <pybind11/pybind11.h>

#include <memory>

#include "bindings/python/boxed.h"
#include "crossdock/endpoint.h"

namespace crossdock::python {

namespace py = pybind11;

/// Shared by an Endpoint and all that came from it, so that it isn't collected, and so closed, while they are in use.
using EndpointRef = std::shared_ptr<Endpoint>;

template <class Value>
struct Owned : Boxable {
  Owned(Value made, EndpointRef owner) : value(std::move(made)), endpoint(std::move(owner)) {}

  Value value;
  EndpointRef endpoint;
};

using PySpan = Owned<Span>;
using PyRemoteSpan = Owned<RemoteSpan>;
using PyTransfer = Owned<Transfer>;

struct PyRegion : PySpan {
  using Owned::Owned;
  Region region() const { return Region(value.sources().front()); }
};

struct PyRemote : PyRemoteSpan {
  using Owned::Owned;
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
py::dict dict_of(const Stats& stats);
/// Cancels it if the time runs out, or at Ctrl-C.
py::object wait_for_result(const Transfer& transfer, const py::handle& timeout);
std::vector<Transfer> transfers_of(const py::handle& transfers);

}  // namespace crossdock::python
