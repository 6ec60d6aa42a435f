#pragma once

// Spans from whatever Python allows in their place.

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "crossdock/endpoint.h"

namespace crossdock::python {

namespace py = pybind11;

struct DescribedSpan {
  Span span;
  std::string description;  ///< Short enough for a ticket.
};

/// A span, a bare tensor, or a list of these.
DescribedSpan described_span_of(Endpoint& endpoint, const py::handle& value);
/// A remote span, or a list of them.
RemoteSpan remote_span_of(const py::handle& value, const char* what);
std::vector<NamedSpan> named_spans_of(Endpoint& endpoint, const py::handle& dict);

/// The two sides of a transfer. If the local one is a dict they are matched by name, and each length is checked. Where
/// whole tensors meet, their dtypes and shapes are checked, and the local one is walked in the remote one's order.
class Sides {
 public:
  /// The objects must outlive it.
  Sides(Endpoint& endpoint, const py::handle& local, const py::handle& remote, const char* remote_role);
  Sides(const Sides&) = delete;
  Sides& operator=(const Sides&) = delete;

  const Span& local() const { return *local_; }
  const RemoteSpan& remote() const { return *remote_; }

 private:
  void match_lists(Endpoint& endpoint, const py::handle& local, const py::handle& remote, const char* remote_role);
  void match_names(Endpoint& endpoint, const py::handle& local, const py::handle& remote, const char* remote_role);

  Span built_local_;
  RemoteSpan built_remote_;
  const Span* local_ = &built_local_;
  const RemoteSpan* remote_ = &built_remote_;
};

}  // namespace crossdock::python
