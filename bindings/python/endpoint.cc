#include <pybind11/stl.h>

#include "bindings/python/convert.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/sides.h"
#include "bindings/python/tensors.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

using namespace py::literals;

struct PyEndpoint : Boxable {
  EndpointRef ref;
};

// Guarded by the GIL.
std::vector<std::weak_ptr<Endpoint>>& all_endpoints() {
  static auto* const all = new std::vector<std::weak_ptr<Endpoint>>;
  return *all;
}

// Tensors that aren't fenced by then are kept alive for ever, so a longer wait would protect nothing. This one outlasts
// the two seconds for which a dead holder's copies may go on.
void abandon(Endpoint& endpoint) {
  endpoint.close_regardless(std::min<Duration>(std::chrono::seconds(3), endpoint.timeout()));
}

PyEndpoint make_endpoint(std::optional<std::string> name, std::optional<std::string> listen, Transports transports,
                         const py::handle& timeout) {
  EndpointOptions options{std::move(name), std::move(listen), list_of(std::move(transports))};
  if (!timeout.is_none()) options.timeout = patience_of(timeout);
  // Only Python objects hold these references, so the last is dropped with the GIL.
  const EndpointRef endpoint(without_gil([&] { return new Endpoint(options); }), [](Endpoint* unused) {
    without_gil([&] {
      abandon(*unused);
      delete unused;
    });
    catch_up();
  });
  std::erase_if(all_endpoints(), [](const auto& weak) { return weak.expired(); });
  all_endpoints().push_back(endpoint);
  catch_up();
  return {{}, endpoint};
}

void close_endpoint(const PyEndpoint& self, const py::handle& timeout) {
  const auto patience = timeout.is_none() ? std::nullopt : std::optional(patience_of(timeout));
  close_and_release([&] { self.ref->close(patience); });
}

void shut_down() {
  for (const auto& weak : std::exchange(all_endpoints(), {})) {
    if (const EndpointRef endpoint = weak.lock()) without_gil([&] { abandon(*endpoint); });
  }
  stop_scheduling();
  catch_up();
}

Access access_of(std::string_view access) {
  if (access == "r") return Access::read;
  if (access == "w") return Access::write;
  if (access == "rw") return Access::read_write;
  throw py::value_error(fmt::format("access must be 'r', 'w' or 'rw', not '{}'", printable(access)));
}

PyRegion register_tensor(const PyEndpoint& self, const py::handle& tensor) {
  auto [memory, origin] = prepare_to_register(tensor);
  return {without_gil([&self, &taken = memory] { return self.ref->register_memory(std::move(taken)); }), self.ref,
          std::move(origin)};
}

PyRegion allocate(const PyEndpoint& self, const py::handle& nbytes, const py::handle& device) {
  const std::uint64_t size = unsigned_of(nbytes, "nbytes");
  const Place place = place_of(device);
  return {without_gil([&] { return self.ref->allocate(size, place); }), self.ref};
}

py::bytes export_ticket(const PyEndpoint& self, const py::handle& span, std::string_view access,
                        const py::handle& after) {
  catch_up();
  if (PyDict_Check(span.ptr()))
    return self.ref->export_named(named_spans_of(*self.ref, span), access_of(access), after_of(after));
  DescribedSpan unnamed = described_span_of(*self.ref, span);
  return self.ref->export_span(unnamed.span, access_of(access), after_of(after), std::move(unnamed.description));
}

py::object revoke(const PyEndpoint& self, const py::handle& ticket, bool wait) {
  Transfer fenced = self.ref->revoke(bytes_of(ticket, "a ticket"));
  return wait ? wait_for_result(fenced, py::none()) : py::cast(PyTransfer{std::move(fenced), self.ref});
}

TransferOptions options_of(const Arguments<5>& arguments) {
  const auto& [source, target, notify, signal, after] = arguments;
  TransferOptions options{.after = after_of(after)};
  if (!notify.is_none()) options.notify = notification_of(notify, "notify");
  if (!signal.is_none()) options.signal = remote_span_of(signal, "signal");
  return options;
}

constexpr Parameters<5> kWrite{"write",
                               {"source", "target", "notify", "signal", "after"},
                               2,
                               2,
                               "write($self, source, target, *, notify=None, signal=None, after=None)\n--\n\n"
                               "Copies local bytes to a peer. The signal, then the notification, follow the data."};
constexpr Parameters<5> kRead{"read", kWrite.names, 2, 2,
                              "read($self, source, target, *, notify=None, signal=None, after=None)\n--\n\n"
                              "Copies a peer's bytes here. The signal, then the notification, follow the data."};

py::object write(py::handle self, const Arguments<5>& arguments) {
  const EndpointRef& endpoint = unbox<PyEndpoint>(self)->ref;
  catch_up();
  const Sides sides(*endpoint, arguments[0], arguments[1], "write's target");
  return box(
      [&] { return PyTransfer(endpoint->write(sides.local(), sides.remote(), options_of(arguments)), endpoint); });
}

py::object read(py::handle self, const Arguments<5>& arguments) {
  const EndpointRef& endpoint = unbox<PyEndpoint>(self)->ref;
  catch_up();
  const Sides sides(*endpoint, arguments[1], arguments[0], "read's source");
  return box(
      [&] { return PyTransfer(endpoint->read(sides.remote(), sides.local(), options_of(arguments)), endpoint); });
}

PyTransfer fetch_add(const PyEndpoint& self, const py::handle& word, const py::handle& value) {
  // A negative number subtracts.
  const bool negative = PyIndex_Check(value.ptr()) && value < py::int_(0);
  const std::uint64_t addend = negative ? -unsigned_of(-py::int_(py::reinterpret_borrow<py::object>(value)), "value")
                                        : unsigned_of(value, "value");
  return {self.ref->fetch_add(remote_span_of(word, "the word"), addend), self.ref};
}

PyTransfer compare_swap(const PyEndpoint& self, const py::handle& word, const py::handle& expected,
                        const py::handle& desired) {
  return {self.ref->compare_swap(remote_span_of(word, "the word"), unsigned_of(expected, "expected"),
                                 unsigned_of(desired, "desired")),
          self.ref};
}

std::uint64_t wait_signal(const PyEndpoint& self, const py::handle& word, const py::handle& value,
                          const py::handle& timeout) {
  const Span span = described_span_of(*self.ref, word).span;
  const std::uint64_t wanted = unsigned_of(value, "value");
  const Duration patience = patience_of(timeout);
  std::uint64_t seen = 0;
  if (!wait_in_turns(patience,
                     [&](Duration turn) { return (seen = self.ref->wait_signal(span, wanted, turn)) >= wanted; })) {
    throw Error(Fault::timeout,
                fmt::format("the signal was still {}, not {}, after {}", seen, wanted, in_seconds(patience)));
  }
  return seen;
}

PyTransfer notify(const PyEndpoint& self, const PyPeer& peer, const py::handle& payload, const py::handle& after) {
  const std::vector<Transfer> earlier = after.is_none() ? std::vector<Transfer>() : transfers_of(after);
  return {self.ref->notify(peer, notification_of(payload, "the payload"), earlier), self.ref};
}

py::list notifications(const PyEndpoint& self, const py::handle& timeout, const py::handle& prefix) {
  const std::string start = bytes_of(prefix, "prefix");
  std::vector<Notification> notes;
  wait_in_turns(patience_of(timeout), [&](Duration turn) {
    notes = self.ref->notifications(turn, start);
    return !notes.empty();
  });
  py::list taken;
  for (Notification& note : notes) taken.append(PyNotification{std::move(note)});
  return taken;
}

}  // namespace

void define_endpoint(py::module_& module) {
  BoxedClass<PyEndpoint> type(
      module, "crossdock.Endpoint",
      "Serves this process's memory to the holders of its tickets, and reaches the memory of others.");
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
           "Zeroed memory that local peers can map, on 'cpu', 'pinned' or 'cuda:N'.")
      .def("export", export_ticket, "span"_a, "access"_a = "rw", py::kw_only(), "after"_a = py::none(),
           "A ticket for a span, or for a dict of named spans. Send it by any means.")
      .def("revoke", revoke, "ticket"_a, py::kw_only(), "wait"_a = true,
           "Returns once nothing more can land through the ticket; or, without `wait`, a handle at once.")
      .def(
          "open",
          [](const PyEndpoint& self, const py::handle& ticket) {
            return PyRemote(self.ref->open(bytes_of(ticket, "a ticket")), self.ref);
          },
          "ticket"_a, "Returns at once. If the owner refuses the ticket, transfers say so.")

      .def("fetch_add", fetch_add, "word"_a, "value"_a, "Adds to a peer's 64-bit word. The result is the old word.")
      .def("compare_swap", compare_swap, "word"_a, "expected"_a, "desired"_a,
           "Sets a peer's 64-bit word if it is `expected`. The result is the old word.")
      .def("wait_signal", wait_signal, "word"_a, "value"_a, "timeout"_a = py::none(),
           "Returns a local 64-bit word once it is at least `value`.")
      .def("notify", notify, "peer"_a, "payload"_a, py::kw_only(), "after"_a = py::none(),
           "Sends a message; with `after`, only once those transfers have succeeded.")
      .def("notifications", notifications, "timeout"_a = 0.0, "prefix"_a = py::bytes(),
           "Takes the messages that start with `prefix`, waiting up to `timeout` for the first.")
      .def(
          "stats",
          [](const PyEndpoint& self) {
            catch_up();
            return dict_of(self.ref->stats());
          },
          "Counters, as a dict.")
      .def("close", close_endpoint, "timeout"_a = py::none(),
           "Finishes the transfers whose handles were dropped, cancels the others, and revokes its tickets. The "
           "timeout is the endpoint's by default.")
      .def("__enter__", [](py::object self) { return self; })
      .def("__exit__", [](const PyEndpoint& self,
                          const py::args& raised) { close_on_exit(raised, [&] { close_endpoint(self, py::none()); }); })
      .def("__repr__", [](const PyEndpoint& self) {
        return py::str("<crossdock.Endpoint {!r} at {}>").format(text_of(self.ref->name()), self.ref->address());
      });
  module.def("catch_up", catch_up);
  module.def("shut_down", shut_down);
}

}  // namespace crossdock::python
