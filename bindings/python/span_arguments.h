#pragma once

// Turns the arguments of `write`, `read` and `export` into spans. An argument may be a span, a bare tensor, or a list
// or dict of those.

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "crossdock/endpoint.h"

namespace crossdock::python {

namespace py = pybind11;

struct DescribedSpan {
  Span span;
  std::string description;  ///< See descriptions.h.
};

/// Accepts a span, a bare tensor, or a list of these.
DescribedSpan described_span_of(Endpoint& endpoint, const py::handle& value);
/// Accepts a remote span, or a list of them.
RemoteSpan remote_span_of(const py::handle& value, const char* what);
std::vector<NamedSpan> named_spans_of(Endpoint& endpoint, const py::handle& dict);

/// The local and remote spans of one transfer. If the local argument is a dict, the two sides are matched by name, and
/// each pair must have equal lengths. Where both sides are whole tensors, `match_tensors` checks them.
class TransferSpans {
 public:
  /// `local` and `remote` must outlive this object. `remote_role` names the remote argument in errors.
  TransferSpans(Endpoint& endpoint, const py::handle& local, const py::handle& remote, const char* remote_role);
  TransferSpans(const TransferSpans&) = delete;
  TransferSpans& operator=(const TransferSpans&) = delete;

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
