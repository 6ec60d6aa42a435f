#include "bindings/python/sides.h"

#include <map>

#include "bindings/python/convert.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/tensors.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

bool is_list(const py::handle& value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

Span single_local(Endpoint& endpoint, const py::handle& value) {
  if (const auto* span = unbox<PySpan>(value)) return span->value;
  if (unbox<PyRemoteSpan>(value)) {
    throw py::type_error("expected memory of this process, not a peer's; write and read both take (source, target)");
  }
  Memory memory = memory_of(value);
  const auto borrow = [&] { return endpoint.borrow(std::move(memory)); };
  // The first use of a GPU loads kernels and pins staging.
  return memory.place.kind == MemoryKind::host ? borrow() : without_gil(borrow);
}

const RemoteSpan& single_remote(const py::handle& value, const char* what) {
  if (const auto* span = unbox<PyRemoteSpan>(value)) return span->value;
  throw py::type_error(cat(what, " must be a remote span, from Endpoint.open, not ", type_name(value)));
}

std::string name_of(const py::handle& key) {
  if (!PyUnicode_Check(key.ptr())) throw py::type_error(cat("a span's name must be a str, not ", type_name(key)));
  return py::str(key);
}

std::string in_quotes(const std::string& name) { return cat("'", printable(name), "'"); }

std::vector<std::pair<std::string, RemoteSpan>> named_remotes_of(const py::handle& value, const char* what) {
  std::vector<std::pair<std::string, RemoteSpan>> named;
  if (const auto* opened = unbox<PyRemote>(value)) return opened->remote().named_spans();
  if (!PyDict_Check(value.ptr())) {
    throw py::type_error(cat("the other side is a dict, so ", what, " must be a dict or a whole opened ticket"));
  }
  for (const auto& [key, item] : py::dict(value.attr("copy")()))
    named.emplace_back(name_of(key), remote_span_of(item, what));
  return named;
}

}  // namespace

Span local_span_of(Endpoint& endpoint, const py::handle& value) {
  if (!is_list(value)) return single_local(endpoint, value);
  std::vector<Span> parts;
  for (const py::handle item : value) parts.push_back(single_local(endpoint, item));
  return Span::join(parts);
}

RemoteSpan remote_span_of(const py::handle& value, const char* what) {
  if (!is_list(value)) return single_remote(value, what);
  std::vector<RemoteSpan> parts;
  for (const py::handle item : value) parts.push_back(single_remote(item, what));
  return RemoteSpan::join(parts);
}

std::vector<NamedSpan> named_spans_of(Endpoint& endpoint, const py::handle& dict) {
  std::vector<NamedSpan> named;
  // A copy, since taking a tensor runs Python code, which may change the dict.
  for (const auto& [key, item] : py::dict(dict.attr("copy")()))
    named.push_back({name_of(key), local_span_of(endpoint, item)});
  return named;
}

Sides::Sides(Endpoint& endpoint, const py::handle& local, const py::handle& remote, const char* remote_role) {
  if (PyDict_Check(local.ptr())) {
    match_names(endpoint, local, remote, remote_role);
    return;
  }
  if (const auto* span = unbox<PySpan>(local)) {
    local_ = &span->value;
  } else {
    built_local_ = local_span_of(endpoint, local);
  }
  if (is_list(remote)) {
    built_remote_ = remote_span_of(remote, remote_role);
  } else {
    remote_ = &single_remote(remote, remote_role);
  }
}

void Sides::match_names(Endpoint& endpoint, const py::handle& local, const py::handle& remote,
                        const char* remote_role) {
  std::map<std::string, Span> unmatched;
  for (NamedSpan& named : named_spans_of(endpoint, local))
    unmatched.emplace(std::move(named.name), std::move(named.span));
  std::vector<Span> locals;
  std::vector<RemoteSpan> remotes;
  for (auto& [name, span] : named_remotes_of(remote, remote_role)) {
    const auto match = unmatched.extract(name);
    if (!match)
      throw std::invalid_argument(
          cat("the remote side has a span named ", in_quotes(name), ", and the local side has none"));
    if (match.mapped().nbytes() != span.nbytes()) {
      throw std::invalid_argument(cat("the span ", in_quotes(name), " has ", grouped(match.mapped().nbytes()),
                                      " bytes here and ", grouped(span.nbytes()), " at ",
                                      printable(peer_of(span).name())));
    }
    locals.push_back(std::move(match.mapped()));
    remotes.push_back(std::move(span));
  }
  if (!unmatched.empty()) {
    throw std::invalid_argument(cat("the remote side has no span named ", in_quotes(unmatched.begin()->first)));
  }
  built_local_ = Span::join(locals);
  const auto* whole = unbox<PyRemote>(remote);
  built_remote_ = whole ? whole->value : RemoteSpan::join(remotes);
}

}  // namespace crossdock::python
