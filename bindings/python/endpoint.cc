// Defines crossdock.Endpoint.

#include <pybind11/stl.h>

#include "bindings/python/convert.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/span_arguments.h"
#include "bindings/python/tensors.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

using namespace py::literals;

struct PyEndpoint : Boxable {
  /// Returns the Python object that boxes this value.
  EndpointRef object() const { return box_of(*this); }

  std::shared_ptr<Endpoint> ref;
};

// The GIL guards the list.
std::vector<std::weak_ptr<Endpoint>>& all_endpoints() {
  static auto* const all = new std::vector<std::weak_ptr<Endpoint>>;
  return *all;
}

// Closes an endpoint that was collected, or is still open at exit. Three seconds outlast the two for which a dead
// holder's copies may go on. A longer wait would protect nothing, because unfenced tensors are kept alive for ever.
void force_close(Endpoint& endpoint) {
  endpoint.close_regardless(std::min<Duration>(std::chrono::seconds(3), endpoint.timeout()));
}

PyEndpoint make_endpoint(std::optional<std::string> name, TextOrList listen, TextOrList transports,
                         const py::handle& timeout) {
  EndpointOptions options{.name = std::move(name), .transports = list_of(std::move(transports))};
  if (const auto addresses = list_of(std::move(listen))) options.listen = fmt::to_string(fmt::join(*addresses, ","));
  if (!timeout.is_none()) options.timeout = timeout_of(timeout);
  // Only Python objects own an endpoint, so the deleter always runs with the GIL.
  const std::shared_ptr<Endpoint> endpoint(without_gil([&] { return new Endpoint(options); }), [](Endpoint* unused) {
    without_gil([&] {
      force_close(*unused);
      delete unused;
    });
    run_deferred();
  });
  std::erase_if(all_endpoints(), [](const auto& weak) { return weak.expired(); });
  all_endpoints().push_back(endpoint);
  run_deferred();
  return {{}, endpoint};
}

void close_endpoint(const PyEndpoint& self, const py::handle& timeout) {
  const auto limit = timeout.is_none() ? std::nullopt : std::optional(timeout_of(timeout));
  close_and_release([&] { self.ref->close(limit); });
}

void shut_down() {
  for (const auto& weak : std::exchange(all_endpoints(), {})) {
    if (const std::shared_ptr<Endpoint> endpoint = weak.lock()) without_gil([&] { force_close(*endpoint); });
  }
  stop_scheduling();
  run_deferred();
}

Access access_of(std::string_view access) {
  if (access == "r") return Access::read;
  if (access == "w") return Access::write;
  if (access == "rw") return Access::read_write;
  throw py::value_error(fmt::format("access must be 'r', 'w' or 'rw', not '{}'", printable(access)));
}

PyRegion register_tensor(const PyEndpoint& self, const py::handle& tensor) {
  auto [memory, registered] = prepare_to_register(tensor);
  return {without_gil([&self, &taken = memory] { return self.ref->register_memory(std::move(taken)); }), self.object(),
          std::move(registered)};
}

PyRegion allocate(const PyEndpoint& self, const py::handle& nbytes, const py::handle& device) {
  const std::uint64_t size = unsigned_of(nbytes, "nbytes");
  const Place place = place_of(device);
  return {without_gil([&] { return self.ref->allocate(size, place); }), self.object()};
}

py::bytes export_ticket(const PyEndpoint& self, const py::handle& span, std::string_view access,
                        const py::handle& after) {
  run_deferred();
  if (PyDict_Check(span.ptr()))
    return self.ref->export_named(named_spans_of(*self.ref, span), access_of(access), after_of(after));
  DescribedSpan unnamed = described_span_of(*self.ref, span);
  return self.ref->export_span(unnamed.span, access_of(access), after_of(after), std::move(unnamed.description));
}

py::object revoke(const PyEndpoint& self, const py::handle& ticket, bool wait) {
  Transfer fenced = self.ref->revoke(bytes_of(ticket, "a ticket"));
  return wait ? wait_for_result(fenced, py::none()) : py::cast(PyTransfer{std::move(fenced), self.object()});
}

TransferOptions options_of(const Arguments<5>& arguments) {
  const auto& [source, target, notify, signal, after] = arguments;
  TransferOptions options;
  if (after.is_none()) {
    options.after.current_stream = torch_current_stream;
  } else {
    options.after = after_of(after);
  }
  if (!notify.is_none()) options.notify = notification_of(notify, "notify");
  if (!signal.is_none()) options.signal = remote_span_of(signal, "signal");
  return options;
}

constexpr Parameters<5> kWrite{
    "write",
    {"source", "target", "notify", "signal", "after"},
    2,
    2,
    "write($self, source, target, *, notify=None, signal=None, after=None)\n--\n\n"
    "Copies local bytes to a peer. The peer sees the data, then the signal, then the notification."};
constexpr Parameters<5> kRead{
    "read", kWrite.names, 2, 2,
    "read($self, source, target, *, notify=None, signal=None, after=None)\n--\n\n"
    "Copies a peer's bytes to local memory. The signal and then the notification follow the copy."};

template <class Post>
py::object post(py::handle self, const py::handle& local, const py::handle& remote, const char* remote_role,
                const Post& start) {
  Endpoint& endpoint = *value_in<PyEndpoint>(self).ref;
  run_deferred();
  const auto start_boxed = [&](const Span& local_span, const RemoteSpan& remote_span) {
    return box([&] {
      return PyTransfer{start(endpoint, local_span, remote_span), py::reinterpret_borrow<EndpointRef>(self)};
    });
  };
  // A part of a region is plain bytes, so it has no dtype or shape to match.
  if (Py_IS_TYPE(local.ptr(), Box<PySpan>::type)) {
    if (const auto* remote_span = unbox<PyRemoteSpan>(remote)) {
      const auto& local_span = value_in<PySpan>(local);
      require_in_place(local_span.registered.get());
      return start_boxed(local_span.value, remote_span->value);
    }
  }
  const TransferSpans spans(endpoint, local, remote, remote_role);
  return start_boxed(spans.local(), spans.remote());
}

py::object write(py::handle self, const Arguments<5>& arguments) {
  return post(self, arguments[0], arguments[1], "write's target",
              [&](Endpoint& endpoint, const Span& local, const RemoteSpan& remote) {
                return endpoint.write(local, remote, options_of(arguments));
              });
}

py::object read(py::handle self, const Arguments<5>& arguments) {
  return post(self, arguments[1], arguments[0], "read's source",
              [&](Endpoint& endpoint, const Span& local, const RemoteSpan& remote) {
                return endpoint.read(remote, local, options_of(arguments));
              });
}

PyTransfer fetch_add(const PyEndpoint& self, const py::handle& word, const py::handle& value) {
  // A negative number subtracts.
  const bool negative = PyIndex_Check(value.ptr()) && value < py::int_(0);
  const std::uint64_t addend = negative ? -unsigned_of(-py::int_(py::reinterpret_borrow<py::object>(value)), "value")
                                        : unsigned_of(value, "value");
  return {self.ref->fetch_add(remote_span_of(word, "the word"), addend), self.object()};
}

PyTransfer compare_swap(const PyEndpoint& self, const py::handle& word, const py::handle& expected,
                        const py::handle& desired) {
  return {self.ref->compare_swap(remote_span_of(word, "the word"), unsigned_of(expected, "expected"),
                                 unsigned_of(desired, "desired")),
          self.object()};
}

std::uint64_t wait_signal(const PyEndpoint& self, const py::handle& word, const py::handle& value,
                          const py::handle& timeout) {
  const Span span = described_span_of(*self.ref, word).span;
  const std::uint64_t wanted = unsigned_of(value, "value");
  const Duration limit = timeout_of(timeout);
  std::uint64_t seen = 0;
  if (!wait_without_gil(
          limit, [&](Duration interval) { return (seen = self.ref->wait_signal(span, wanted, interval)) >= wanted; })) {
    throw Error(Fault::timeout,
                fmt::format("the signal was still {}, not {}, after {}", seen, wanted, in_seconds(limit)));
  }
  return seen;
}

PyTransfer notify(const PyEndpoint& self, const py::handle& peer, const py::handle& payload, const py::handle& after) {
  const auto* receiver = unbox<PyPeer>(peer);
  if (!receiver) {
    throw py::type_error(
        fmt::format("peer must be a Peer, such as remote.peer or notification.peer, not {}", type_name(peer)));
  }
  const std::vector<Transfer> earlier = after.is_none() ? std::vector<Transfer>() : transfers_of(after);
  return {self.ref->notify(*receiver, notification_of(payload, "the payload"), earlier), self.object()};
}

py::list notifications(const PyEndpoint& self, const py::handle& timeout, const py::handle& prefix) {
  const std::string start = bytes_of(prefix, "prefix");
  std::vector<Notification> arrived;
  wait_without_gil(timeout_of(timeout), [&](Duration interval) {
    arrived = self.ref->notifications(interval, start);
    return !arrived.empty();
  });
  py::list taken;
  for (Notification& notification : arrived) taken.append(PyNotification{std::move(notification)});
  return taken;
}

}  // namespace

Endpoint& native_endpoint(const py::handle& endpoint) {
  const auto* boxed = unbox<PyEndpoint>(endpoint);
  if (!boxed) throw py::type_error("expected a crossdock.Endpoint, not " + type_name(endpoint));
  return *boxed->ref;
}

void define_endpoint(py::module_& module) {
  BoxedClass<PyEndpoint> type(
      module, "crossdock.Endpoint",
      "Serves this process's memory to the holders of its tickets, and reads and writes the memory of peers.");
  define_fast_method<kWrite, write>(type.handle());
  define_fast_method<kRead, read>(type.handle());
  type.def_new(make_endpoint, "name"_a = py::none(), py::kw_only(), "listen"_a = py::none(),
               "transports"_a = py::none(), "timeout"_a = py::none())
      .def_property_readonly("name", [](const PyEndpoint& self) { return text_of(self.ref->name()); })
      .def_property_readonly("address", [](const PyEndpoint& self) { return self.ref->address(); })
      .def_property_readonly("transports", [](const PyEndpoint& self) { return self.ref->transports(); })
      .def_property_readonly(
          "timeout", [](const PyEndpoint& self) { return std::chrono::duration<double>(self.ref->timeout()).count(); })
      .def_property_readonly("closed", [](const PyEndpoint& self) { return self.ref->closed(); })
      .def("register", register_tensor, "tensor"_a, "Registers a dense tensor or buffer, and keeps it alive.")
      .def("allocate", allocate, "nbytes"_a, "device"_a = "cpu",
           "Allocates zeroed memory that peers on this host can map. `device` is 'cpu', 'pinned' or 'cuda:N'.")
      .def("export", export_ticket, "span"_a, "access"_a = "rw", py::kw_only(), "after"_a = py::none(),
           "Returns a ticket for a span, or for a dict of named spans. Send the ticket to a peer by any means.")
      .def("revoke", revoke, "ticket"_a, py::kw_only(), "wait"_a = true,
           "Revokes a ticket, and returns once no holder can touch the memory through it. With `wait=False`, returns a "
           "Transfer at once.")
      .def(
          "open",
          [](const PyEndpoint& self, const py::handle& ticket) {
            return PyRemote(self.ref->open(bytes_of(ticket, "a ticket")), self.object());
          },
          "ticket"_a,
          "Opens a peer's ticket without waiting for the peer. If the peer refuses the ticket, transfers through it "
          "fail.")

      .def("fetch_add", fetch_add, "word"_a, "value"_a, "Adds to a peer's 64-bit word. The result is the old word.")
      .def("compare_swap", compare_swap, "word"_a, "expected"_a, "desired"_a,
           "Sets a peer's 64-bit word if it is `expected`. The result is the old word.")
      .def("wait_signal", wait_signal, "word"_a, "value"_a, "timeout"_a = py::none(),
           "Returns a local 64-bit word once it is at least `value`.")
      .def("notify", notify, "peer"_a, "payload"_a, py::kw_only(), "after"_a = py::none(),
           "Sends a notification. With `after`, it is sent only once those transfers have succeeded.")
      .def("notifications", notifications, "timeout"_a = 0.0, "prefix"_a = py::bytes(),
           "Takes the notifications that start with `prefix`, waiting up to `timeout` for the first.")
      .def(
          "stats",
          [](const PyEndpoint& self) {
            run_deferred();
            return dict_of(self.ref->stats());
          },
          "Returns the endpoint's counters, as a dict.")
      .def("close", close_endpoint, "timeout"_a = py::none(),
           "Finishes the transfers whose handles were dropped, cancels the others, and revokes every ticket. The "
           "timeout is the endpoint's by default.")
      .def("__enter__", [](py::object self) { return self; })
      .def("__exit__", [](const PyEndpoint& self,
                          const py::args& raised) { close_on_exit(raised, [&] { close_endpoint(self, py::none()); }); })
      .def("__repr__", [](const PyEndpoint& self) {
        return py::str("<crossdock.Endpoint {!r} at {}>").format(text_of(self.ref->name()), self.ref->address());
      });
  module.def("run_deferred", run_deferred);
  module.def("shut_down", shut_down);
}

}  // namespace crossdock::python
