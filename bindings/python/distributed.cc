// Defines the classes on which crossdock.distributed runs its messages within a host.

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/polling.h"
#include "bindings/python/slot_exchange.h"
#include "bindings/python/span_arguments.h"
#include "bindings/python/ticket_exchange.h"
#include "engine/collectives/kernels.h"
#include "engine/os/system.h"

namespace crossdock::python {
namespace {

std::span<std::uint64_t> counts_in(const py::buffer_info& buffer) {
  if (buffer.ndim != 1 || buffer.format != "Q" || buffer.strides[0] != sizeof(std::uint64_t)) {
    throw py::type_error("the counts must be an array of unsigned 64-bit integers");
  }
  return {static_cast<std::uint64_t*>(buffer.ptr), static_cast<std::size_t>(buffer.size)};
}

/// The endpoint comes first, so that it outlives the mailbox. The buffers keep the arrays of the counts in place.
struct PyMailbox {
  PyMailbox(const PyRegion& region, std::size_t rings, std::string wakeup, const py::buffer& sent_counts,
            const py::buffer& received_counts)
      : endpoint(region.endpoint),
        sent(sent_counts.request(true)),
        received(received_counts.request(true)),
        counts{counts_in(sent), counts_in(received)},
        value(native_endpoint(endpoint), region.region().memory(), rings, std::move(wakeup)) {}

  EndpointRef endpoint;
  py::buffer_info sent, received;
  MessageCounts counts;
  Mailbox value;
};

/// A device has the number that `Tensor.get_device` gives it.
Place place_of_device(int device) { return device < 0 ? Place{} : Place{MemoryKind::cuda, device}; }

using PartFields = std::tuple<std::size_t, std::size_t, std::uint64_t, std::uint64_t, std::string>;

std::vector<SlotExchange::Part> parts_of(const std::vector<PartFields>& fields) {
  std::vector<SlotExchange::Part> parts;
  parts.reserve(fields.size());
  for (const auto& [ring, rank, offset, nbytes, message] : fields)
    parts.push_back({ring, rank, offset, nbytes, message});
  return parts;
}

/// `dtype` and `op` have the names of the enumerators, in the case that torch gives them.
collectives::Reduction reduction_named(std::string_view dtype, std::string_view op) {
  const auto index_of = [](std::string_view name, std::initializer_list<std::string_view> names) {
    const auto* const found = std::ranges::find(names, name);
    if (found == names.end()) throw py::value_error("no kernel has that dtype or op");
    return found - names.begin();
  };
  return {static_cast<collectives::Dtype>(index_of(
              dtype, {"uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"})),
          static_cast<collectives::Op>(index_of(op, {"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"}))};
}

void launch_reduction(const collectives::Reduction& reduction, const std::vector<std::uint64_t>& terms,
                      std::uint64_t result, std::uint64_t nbytes, int device, std::uint64_t stream) {
  if (terms.size() < 2 || terms.size() > collectives::kMaxBlocks) throw py::value_error("too few or too many terms");
  collectives::Blocks blocks{.nbytes = nbytes};
  for (const std::uint64_t term : terms) blocks.data[blocks.count++] = os::pointer<char>(term);
  without_gil(
      [&] { collectives::reduce(blocks, reduction, os::pointer<char>(result), {os::pointer(stream), device}); });
}

ExchangeOutput output_of(const std::optional<std::pair<unsigned, std::uint64_t>>& own,
                         const std::optional<collectives::Reduction>& reduction) {
  ExchangeOutput output{.reduction = reduction};
  if (own) output.own = {own->first, own->second};
  return output;
}

/// Each exchange keeps its mailbox alive.
struct PySlotExchange {
  PySlotExchange(py::object owner, int device, const std::vector<PartFields>& sends,
                 const std::vector<PartFields>& receives, const std::optional<ExchangeOutput>& output)
      : mailbox(std::move(owner)),
        value(mailbox.cast<PyMailbox&>().value, mailbox.cast<PyMailbox&>().counts, place_of_device(device),
              parts_of(sends), parts_of(receives), output) {}

  py::object mailbox;
  SlotExchange value;
};

/// A ring, a rank, a tensor or None, the message and its `Ack`.
using TicketSend = std::tuple<std::size_t, std::size_t, py::handle, std::string, std::string>;
/// The same, but with the tensor's device, address and size, and then any ticket that has come.
using TicketReceive =
    std::tuple<std::size_t, std::size_t, int, std::uint64_t, std::uint64_t, std::string, std::string, std::string>;

// A ticket may outlive a call that fails, and so holds its tensor. A read ends before `receive` returns.
TicketExchange ticket_exchange_of(PyMailbox& mailbox, const std::vector<TicketSend>& sends,
                                  const std::vector<TicketReceive>& receives) {
  Endpoint& endpoint = mailbox.value.endpoint();
  std::vector<TicketExchange::Part> outgoing, incoming;
  outgoing.reserve(sends.size());
  incoming.reserve(receives.size());
  for (const auto& [ring, rank, tensor, message, ack] : sends) {
    outgoing.push_back(
        {ring, rank, tensor.is_none() ? Span() : described_span_of(endpoint, tensor).span, message, ack});
  }
  for (const auto& [ring, rank, device, address, nbytes, message, ack, ticket] : receives) {
    const Memory target{.data = os::pointer(address), .nbytes = nbytes, .place = place_of_device(device)};
    // The first use of a GPU loads kernels and pins staging memory, which is too slow to do with the GIL.
    Span tensor = nbytes > 0 ? without_gil([&] { return endpoint.borrow(target); }) : Span();
    incoming.push_back({ring, rank, std::move(tensor), message, ack, ticket});
  }
  return {mailbox.value, mailbox.counts, std::move(outgoing), std::move(incoming)};
}

Duration duration_of(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

/// Returns whether the tensors have been read, and how many sends have been acknowledged.
std::pair<bool, std::size_t> finish_ticket_exchange(TicketExchange& exchange, double patience) {
  const WithoutGil released;
  if (!exchange.receive(duration_of(patience))) return {false, 0};
  return {true, exchange.take_acks(duration_of(patience))};
}

py::list tickets_of(const TicketExchange& exchange) {
  py::list tickets;
  for (const std::string& ticket : exchange.tickets()) tickets.append(py::bytes(ticket));
  return tickets;
}

void launch_copy(std::uint64_t source, std::uint64_t target, std::uint64_t nbytes, int device, std::uint64_t stream) {
  const collectives::Blocks blocks{.data = {os::pointer<char>(source)}, .count = 1, .nbytes = nbytes};
  without_gil([&] { collectives::copy(blocks, {{os::pointer<char>(target)}}, {os::pointer(stream), device}); });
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

py::object run_slot_exchange(PySlotExchange& self, std::uint64_t source, const py::tuple& outputs, std::uint64_t stream,
                             double patience, bool may_receive) {
  std::array<char*, collectives::kMaxBlocks> addresses{};
  const std::size_t count = outputs.size();
  for (std::size_t index = 0; index < count; ++index) {
    addresses.at(index) = os::pointer<char>(outputs[index].cast<std::uint64_t>());
  }
  const SlotExchange::Outcome outcome = without_gil([&] {
    return self.value.run(os::pointer(source), {addresses.data(), count}, os::pointer(stream), duration_of(patience),
                          may_receive);
  });
  if (outcome == SlotExchange::Outcome::declined) return py::none();
  if (outcome != SlotExchange::Outcome::received) return py::bool_(outcome == SlotExchange::Outcome::finished);
  const std::vector<unsigned>& slots = self.value.slots();
  return py::bytes(std::string(slots.begin(), slots.end()));
}

}  // namespace

void define_distributed(py::module_& module) {
  py::class_<PyMailbox>(module, "Mailbox")
      .def(py::init<const PyRegion&, std::size_t, std::string, const py::buffer&, const py::buffer&>())
      .def_readonly_static("MAX_PAYLOAD_BYTES", &Mailbox::kMaxPayloadBytes)
      .def_readonly_static("SLOT_BYTES", &Mailbox::kSlotBytes)
      .def_readonly_static("SLOTS_OF_A_KIND", &Mailbox::kSlotsOfAKind)
      .def_static("nbytes_for", Mailbox::nbytes_for)
      .def("connect",
           [](PyMailbox& self, std::size_t ring, const py::handle& mailbox, std::size_t own_ring) {
             self.value.connect(ring, remote_span_of(mailbox, "the mailbox"), own_ring);
           })
      .def("has_mail", [](const PyMailbox& self) { return self.value.has_mail(); })
      .def(
          "await_mail",
          [](const PyMailbox& self, double seconds) {
            return without_gil([&] { return spin_until([&] { return self.value.has_mail(); }, duration_of(seconds)); });
          })
      .def("set_asleep", [](PyMailbox& self, bool asleep) { self.value.set_asleep(asleep); })
      .def("take", take_mail)
      .def("is_mapped", [](PyMailbox& self, std::size_t ring) { return self.value.is_mapped(ring); })
      .def("put", put_mail)
      .def("unconfirmed", unconfirmed_mail)
      .def("read_signal",
           [](const PyMailbox& self, std::size_t ring) {
             return PyRemoteSpan{{}, self.value.read_signal(ring), self.endpoint};
           })
      .def("add_slots",
           [](PyMailbox& self, std::size_t ring, bool on_gpu, const py::handle& slots) {
             self.value.add_slots(ring, on_gpu, remote_span_of(slots, "the slots"));
           })
      .def("has_free_slot", [](PyMailbox& self, std::size_t ring,
                               bool on_gpu) { return self.value.free_slot(ring, on_gpu).has_value(); })
      .def("claim_slot", claim_slot)
      .def("set_own_slots",
           [](PyMailbox& self, std::size_t ring, bool on_gpu, const py::handle& slots) {
             self.value.set_own_slots(ring, on_gpu,
                                      slots.is_none() ? Memory{} : slots.cast<PyRegion>().region().memory());
           })
      .def("release_slot",
           [](PyMailbox& self, std::size_t ring, unsigned slot) { self.value.release_slot(ring, slot); });

  py::class_<collectives::Reduction>(module, "ReductionKernel")
      .def(py::init(&reduction_named))
      .def_readonly_static("MAX_TERMS", &collectives::kMaxBlocks)
      .def("launch", launch_reduction);

  py::class_<ExchangeOutput>(module, "ExchangeOutput").def(py::init(&output_of));

  py::class_<PySlotExchange>(module, "SlotExchange")
      .def(py::init<py::object, int, const std::vector<PartFields>&, const std::vector<PartFields>&,
                    const std::optional<ExchangeOutput>&>())
      .def("run", run_slot_exchange)
      .def("release", [](PySlotExchange& self) { self.value.release(); });

  py::class_<TicketExchange>(module, "TicketExchange")
      .def(py::init(&ticket_exchange_of), py::keep_alive<1, 2>())
      .def("send", [](TicketExchange& self) { return without_gil([&] { return self.send(); }); })
      .def("finish", finish_ticket_exchange)
      .def("tickets", tickets_of);

  module.def("launch_copy", launch_copy);
  module.def("await_stream", [](std::uint64_t stream, int device, double patience) {
    return without_gil([&] { return await_stream(os::pointer(stream), device, duration_of(patience)); });
  });
}

}  // namespace crossdock::python
