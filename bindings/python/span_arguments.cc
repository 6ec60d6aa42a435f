#include "bindings/python/span_arguments.h"

#include <map>

#include "bindings/python/convert.h"
#include "bindings/python/descriptions.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/matching.h"
#include "bindings/python/objects.h"
#include "bindings/python/tensors.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

bool is_list(const py::handle& value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

// Returns an empty description unless the span is a whole region. Throws if the registered tensor has changed.
std::string_view checked_description(const PySpan& span, const py::handle& object) {
  if (!span.registered) return {};
  require_in_place(span.registered.get());
  if (!Py_IS_TYPE(object.ptr(), Box<PyRegion>::type)) return {};
  if (span.registered->hold && span.registered->hold->reinterpreted()) {
    throw py::value_error(
        "the registered tensor now has another dtype or other strides; close its region and register it again");
  }
  return span.registered->description;
}

DescribedSpan single_local(Endpoint& endpoint, const py::handle& value) {
  if (const auto* span = unbox<PySpan>(value)) return {span->value, std::string(checked_description(*span, value))};
  if (unbox<PyRemoteSpan>(value)) {
    throw py::type_error("expected memory of this process, not a peer's; write and read both take (source, target)");
  }
  DescribedMemory tensor = memory_of(value);
  const auto borrow = [&] { return endpoint.borrow(std::move(tensor.memory)); };
  // The first use of a GPU loads kernels and pins staging memory, which is too slow to do with the GIL.
  return {tensor.memory.place.kind == MemoryKind::host ? borrow() : without_gil(borrow), std::move(tensor.description)};
}

/// The spans of one local argument, before they are joined.
struct LocalParts {
  LocalParts(Endpoint& endpoint, const py::handle& value) {
    JoinedDescription all;
    const auto add = [&](const py::handle& item) {
      if (const auto* span = unbox<PySpan>(item)) {
        all.add(checked_description(*span, item), span->value.nbytes());
        spans.push_back(span->value);
      } else {
        DescribedSpan bare = single_local(endpoint, item);
        all.add(bare.description, bare.span.nbytes());
        spans.push_back(std::move(bare.span));
      }
      nbytes += spans.back().nbytes();
    };
    if (is_list(value)) {
      spans.reserve(py::len(value));
      for (const py::handle item : value) add(item);
    } else {
      add(value);
    }
    description = all.take();
  }

  Span take_joined() { return spans.size() == 1 ? std::move(spans[0]) : Span::join(spans); }

  std::vector<Span> spans;
  std::string description;
  std::uint64_t nbytes = 0;
};

const PyRemoteSpan& single_remote(const py::handle& value, const char* what) {
  if (const auto* span = unbox<PyRemoteSpan>(value)) return *span;
  throw py::type_error(fmt::format("{} must be a remote span, from Endpoint.open, not {}", what, type_name(value)));
}

std::string description_of(const Remote& remote) {
  JoinedDescription all;
  const auto named = remote.named_spans();
  for (const auto& [name, span] : named) all.add(remote.description(name), span.nbytes());
  return named.empty() ? std::string(remote.description()) : all.take();
}

std::string_view description_of(const PyRemoteSpan& span) {
  if (!span.description) span.description = description_of(Remote(span.value.sources().front()));
  return *span.description;
}

std::string remote_description_of(const py::handle& value, const char* what) {
  if (!is_list(value)) return std::string(description_of(single_remote(value, what)));
  JoinedDescription all;
  for (const py::handle item : value) {
    const PyRemoteSpan& span = single_remote(item, what);
    all.add(description_of(span), span.value.nbytes());
  }
  return all.take();
}

std::string name_of(const py::handle& key) {
  if (!PyUnicode_Check(key.ptr()))
    throw py::type_error(fmt::format("a span's name must be a str, not {}", type_name(key)));
  return py::str(key);
}

std::string in_quotes(const std::string& name) { return fmt::format("'{}'", printable(name)); }

// Loops run over a copy, because converting a tensor runs Python code, which may change the dict.
py::dict copy_of(const py::handle& dict) { return dict.attr("copy")(); }

// Returns the end of an error message, or nothing unless each side is one tensor.
std::string both_types(std::string_view here, std::uint64_t nbytes_here, std::string_view there,
                       std::uint64_t nbytes_there) {
  const auto ours = parse_description(here, nbytes_here);
  const auto theirs = parse_description(there, nbytes_there);
  if (!ours || !theirs || ours->size() != 1 || theirs->size() != 1) return {};
  return fmt::format(": it is {} here and {} there", ours->front().type.text(), theirs->front().type.text());
}

struct NamedRemote {
  std::string name;
  RemoteSpan span;
  std::string description;
};

std::vector<NamedRemote> named_remotes_of(const py::handle& value, const char* what) {
  std::vector<NamedRemote> named;
  if (const auto* opened = unbox<PyRemote>(value)) {
    const Remote remote = opened->remote();
    for (auto& [name, span] : remote.named_spans())
      named.push_back({name, std::move(span), std::string(remote.description(name))});
    return named;
  }
  if (!PyDict_Check(value.ptr())) {
    throw py::type_error(fmt::format("the other side is a dict, so {} must be a dict or a whole opened ticket", what));
  }
  for (const auto& [key, item] : copy_of(value))
    named.push_back({name_of(key), remote_span_of(item, what), remote_description_of(item, what)});
  return named;
}

}  // namespace

DescribedSpan described_span_of(Endpoint& endpoint, const py::handle& value) {
  if (!is_list(value)) return single_local(endpoint, value);
  LocalParts parts(endpoint, value);
  return {parts.take_joined(), std::move(parts.description)};
}

RemoteSpan remote_span_of(const py::handle& value, const char* what) {
  if (!is_list(value)) return single_remote(value, what).value;
  std::vector<RemoteSpan> parts;
  for (const py::handle item : value) parts.push_back(single_remote(item, what).value);
  return RemoteSpan::join(parts);
}

std::vector<NamedSpan> named_spans_of(Endpoint& endpoint, const py::handle& dict) {
  std::vector<NamedSpan> named;
  for (const auto& [key, item] : copy_of(dict)) {
    DescribedSpan part = described_span_of(endpoint, item);
    named.push_back({name_of(key), std::move(part.span), std::move(part.description)});
  }
  return named;
}

// If the lengths differ, the tensors are not matched, and the engine refuses the transfer.
TransferSpans::TransferSpans(Endpoint& endpoint, const py::handle& local, const py::handle& remote,
                             const char* remote_role) {
  if (PyDict_Check(local.ptr())) {
    match_names(endpoint, local, remote, remote_role);
    return;
  }
  if (is_list(local) || is_list(remote)) {
    match_lists(endpoint, local, remote, remote_role);
    return;
  }
  std::string bare_description;
  std::string_view here;
  if (const auto* span = unbox<PySpan>(local)) {
    local_ = &span->value;
    here = checked_description(*span, local);
  } else {
    DescribedSpan bare = single_local(endpoint, local);
    built_local_ = std::move(bare.span);
    here = bare_description = std::move(bare.description);
  }
  const PyRemoteSpan& other = single_remote(remote, remote_role);
  remote_ = &other.value;
  if (here.empty() || match_trivially(here, description_of(other)) || local_->nbytes() != remote_->nbytes()) return;
  if (local_ != &built_local_) built_local_ = *std::exchange(local_, &built_local_);
  match_tensors({{&built_local_, 1}, here, description_of(other), *remote_});
}

void TransferSpans::match_lists(Endpoint& endpoint, const py::handle& local, const py::handle& remote,
                                const char* remote_role) {
  LocalParts parts(endpoint, local);
  built_remote_ = remote_span_of(remote, remote_role);
  if (!parts.description.empty() && parts.nbytes == built_remote_.nbytes()) {
    match_tensors({parts.spans, parts.description, remote_description_of(remote, remote_role), built_remote_});
  }
  built_local_ = parts.take_joined();
}

void TransferSpans::match_names(Endpoint& endpoint, const py::handle& local, const py::handle& remote,
                                const char* remote_role) {
  std::map<std::string, LocalParts> unmatched;
  for (const auto& [key, item] : copy_of(local)) unmatched.try_emplace(name_of(key), endpoint, item);
  std::vector<Span> locals;
  std::vector<RemoteSpan> remotes;
  for (auto& [name, span, description] : named_remotes_of(remote, remote_role)) {
    const auto match = unmatched.extract(name);
    if (!match)
      throw std::invalid_argument(
          fmt::format("the remote side has a span named {}, and the local side has none", in_quotes(name)));
    LocalParts& parts = match.mapped();
    if (parts.nbytes != span.nbytes()) {
      throw std::invalid_argument(fmt::format("the span {} has {} bytes here and {} at {}{}", in_quotes(name),
                                              group_digits(parts.nbytes), group_digits(span.nbytes()),
                                              printable(peer_of(span).name()),
                                              both_types(parts.description, parts.nbytes, description, span.nbytes())));
    }
    match_tensors({parts.spans, parts.description, description, span, &name});
    locals.push_back(parts.take_joined());
    remotes.push_back(std::move(span));
  }
  if (!unmatched.empty()) {
    throw std::invalid_argument(
        fmt::format("the remote side has no span named {}", in_quotes(unmatched.begin()->first)));
  }
  built_local_ = Span::join(locals);
  const auto* whole = unbox<PyRemote>(remote);
  built_remote_ = whole ? whole->value : RemoteSpan::join(remotes);
}

}  // namespace crossdock::python
