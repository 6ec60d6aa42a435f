// Defines the classes on which crossdock.distributed runs its small messages.

#include <pybind11/stl.h>

#include <tuple>

#include "bindings/python/exchange.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/span_arguments.h"
#include "engine/os/system.h"

namespace crossdock::python {
namespace {

/// The endpoint comes first, so that it outlives the mailbox.
struct PyMailbox {
  PyMailbox(const PyRegion& region, std::size_t rings, std::string wakeup)
      : endpoint(region.endpoint),
        value(native_endpoint(endpoint), region.region().memory(), rings, std::move(wakeup)) {}

  EndpointRef endpoint;
  Mailbox value;
};

using PartFields = std::tuple<std::size_t, std::size_t, std::uint64_t, std::uint64_t, std::string>;

std::vector<Exchange::Part> parts_of(const std::vector<PartFields>& fields) {
  std::vector<Exchange::Part> parts;
  parts.reserve(fields.size());
  for (const auto& [ring, rank, offset, nbytes, message] : fields)
    parts.push_back({ring, rank, offset, nbytes, message});
  return parts;
}

std::span<std::uint64_t> counts_in(const py::buffer_info& buffer) {
  if (buffer.ndim != 1 || buffer.format != "Q" || buffer.strides[0] != sizeof(std::uint64_t)) {
    throw py::type_error("the counts must be an array of unsigned 64-bit integers");
  }
  return {static_cast<std::uint64_t*>(buffer.ptr), static_cast<std::size_t>(buffer.size)};
}

/// The first three members keep alive what the last refers to.
struct PyExchange {
  PyExchange(py::object owner, int device, const std::vector<PartFields>& sends,
             const std::vector<PartFields>& receives, const py::buffer& sent_counts, const py::buffer& received_counts)
      : mailbox(std::move(owner)),
        sent(sent_counts.request(true)),
        received(received_counts.request(true)),
        value(mailbox.cast<PyMailbox&>().value, device < 0 ? Place{} : Place{MemoryKind::cuda, device}, parts_of(sends),
              parts_of(receives), counts_in(sent), counts_in(received)) {}

  py::object mailbox;
  py::buffer_info sent, received;
  Exchange value;
};

Duration duration_of(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

py::list take_mail(PyMailbox& self) {
  py::list payloads;
  for (std::size_t ring = 0; ring < self.value.rings(); ++ring) {
    for (; const std::optional<std::string_view> payload = self.value.peek(ring); self.value.pop(ring)) {
      payloads.append(py::bytes(payload->data(), payload->size()));
    }
  }
  return payloads;
}

bool put_mail(PyMailbox& self, std::size_t ring, std::string_view payload) {
  if (payload.size() > Mailbox::kMaxPayloadBytes || !self.value.can_put(ring)) return false;
  self.value.put(ring, payload);
  return true;
}

py::object unconfirmed_mail(const PyMailbox& self, std::size_t ring) {
  const std::optional<Transfer>& write = self.value.unconfirmed(ring);
  return write ? py::cast(PyTransfer{*write, self.endpoint}) : py::none();
}

py::tuple claim_slot(PyMailbox& self, std::size_t ring, bool on_gpu, std::uint64_t nbytes) {
  const std::optional<unsigned> slot = self.value.free_slot(ring, on_gpu);
  if (!slot) throw py::value_error("no slot is free");
  PyRemoteSpan span{{}, self.value.slot_span(ring, *slot, nbytes), self.endpoint};
  self.value.claim_slot(ring, *slot);
  return py::make_tuple(*slot, std::move(span));
}

py::object run_exchange(PyExchange& self, std::uint64_t source, std::uint64_t stream, double patience,
                        bool may_receive) {
  const Exchange::Outcome outcome = without_gil(
      [&] { return self.value.run(os::pointer(source), os::pointer(stream), duration_of(patience), may_receive); });
  if (outcome == Exchange::Outcome::declined) return py::none();
  if (outcome == Exchange::Outcome::sent) return py::bool_(false);
  const std::vector<unsigned>& slots = self.value.slots();
  return py::bytes(std::string(slots.begin(), slots.end()));
}

}  // namespace

void define_distributed(py::module_& module) {
  py::class_<PyMailbox>(module, "Mailbox")
      .def(py::init<const PyRegion&, std::size_t, std::string>())
      .def_readonly_static("MAX_PAYLOAD_BYTES", &Mailbox::kMaxPayloadBytes)
      .def_readonly_static("SLOT_BYTES", &Mailbox::kSlotBytes)
      .def_readonly_static("SLOTS_OF_A_KIND", &Mailbox::kSlotsOfAKind)
      .def_static("nbytes_for", Mailbox::nbytes_for)
      .def("connect",
           [](PyMailbox& self, std::size_t ring, const py::handle& mailbox, std::size_t own_ring) {
             self.value.connect(ring, remote_span_of(mailbox, "the mailbox"), own_ring);
           })
      .def("has_mail", [](const PyMailbox& self) { return self.value.has_mail(); })
      .def("await_mail",
           [](const PyMailbox& self, double seconds) {
             return without_gil([&] { return await_mail(self.value, duration_of(seconds)); });
           })
      .def("set_asleep", [](PyMailbox& self, bool asleep) { self.value.set_asleep(asleep); })
      .def("take", take_mail)
      .def("is_mapped", [](PyMailbox& self, std::size_t ring) { return self.value.is_mapped(ring); })
      .def("put", put_mail)
      .def("unconfirmed", unconfirmed_mail)
      .def("add_slots",
           [](PyMailbox& self, std::size_t ring, bool on_gpu, const py::handle& slots) {
             self.value.add_slots(ring, on_gpu, remote_span_of(slots, "the slots"));
           })
      .def("has_free_slot", [](PyMailbox& self, std::size_t ring,
                               bool on_gpu) { return self.value.free_slot(ring, on_gpu).has_value(); })
      .def("claim_slot", claim_slot)
      .def("release_slot",
           [](PyMailbox& self, std::size_t ring, unsigned slot) { self.value.release_slot(ring, slot); });

  py::class_<PyExchange>(module, "Exchange")
      .def(py::init<py::object, int, const std::vector<PartFields>&, const std::vector<PartFields>&, const py::buffer&,
                    const py::buffer&>())
      .def("run", run_exchange)
      .def("release", [](PyExchange& self) { self.value.release(); });

  module.def("await_stream", [](std::uint64_t stream, int device, double patience) {
    return without_gil([&] { return await_stream(os::pointer(stream), device, duration_of(patience)); });
  });
}

}  // namespace crossdock::python
