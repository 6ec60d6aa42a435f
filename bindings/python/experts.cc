// crossdock.ep is the public face of this. It checks the tensors whose addresses come here.

#include "engine/ep/experts.h"

#include <pybind11/stl.h>

#include "bindings/python/convert.h"
#include "bindings/python/dlpack.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/tensors.h"
#include "engine/ep/format.h"
#include "engine/ep/segments.h"
#include "engine/ep/tally.h"
#include "engine/os/system.h"

namespace crossdock::python {
namespace {

using Address = std::uint64_t;

/// As `interruptibly`, for a whole call.
struct Interruptible {
  WithoutGil released;
  InterruptScope scope{[this] { released.check_signals(); }};
};
using Unlocked = py::call_guard<Interruptible>;

AllGather with_gil(const py::handle& all_gather) {
  return [all_gather](const std::string& ours) {
    const py::gil_scoped_acquire held;
    return all_gather(py::bytes(ours)).cast<std::vector<std::string>>();
  };
}

py::object capsule_or_none(const std::optional<Memory>& memory) {
  return memory ? to_capsule(*memory, false) : py::none();
}

void define_options(py::module_& module) {
  using Options = ExpertOptions;
  py::class_<Options>(module, "ExpertOptions")
      .def(py::init<>())
      .def_readwrite("rank", &Options::rank)
      .def_readwrite("num_experts", &Options::num_experts)
      .def_readwrite("hidden", &Options::hidden)
      .def_readwrite("top_k", &Options::top_k)
      .def_readwrite("max_tokens", &Options::max_tokens)
      .def_readwrite("dtype", &Options::dtype)
      .def_readwrite("align", &Options::align)
      .def_readwrite("fp8", &Options::fp8)
      .def_readwrite("expand", &Options::expand)
      .def_readwrite("mask_failures", &Options::mask_failures)
      .def_readwrite("max_sms", &Options::max_sms)
      .def_readwrite("pool_bytes", &Options::pool_bytes)
      .def_readwrite("node", &Options::node)
      .def_readwrite("objection", &Options::objection)
      .def("set_late_timeout",
           [](Options& self, const py::handle& timeout) {
             constexpr Duration kYear = std::chrono::days(365);
             self.late_timeout = std::min(timeout_of(timeout), kYear);
           })
      .def("set_endpoint", [](Options& self, const py::handle& device, std::optional<std::string> listen,
                              Transports transports, const py::handle& timeout) {
        self.place = place_of(device);
        self.endpoint = {.listen = std::move(listen), .transports = list_of(std::move(transports))};
        if (!timeout.is_none()) self.endpoint.timeout = timeout_of(timeout);
      });
}

/// Lets Python set a pointer as a number.
template <class Struct, class Pointer>
void define_address(py::class_<Struct>& type, const char* name, Pointer Struct::* member) {
  type.def_property(
      name, [member](const Struct& self) { return os::address_of(self.*member); },
      [member](Struct& self, Address address) { self.*member = os::pointer<std::remove_pointer_t<Pointer>>(address); });
}

void define_tokens(py::module_& module) {
  using Tokens = ExpertGroup::Tokens;
  py::class_<ExpertGroup::Routing>(module, "ExpertRouting")
      .def(py::init<std::int64_t, std::int64_t, std::int64_t, bool, std::int64_t, bool>());
  py::class_<Tokens> type(module, "ExpertTokens");
  type.def(py::init([](const ExpertGroup::Routing& routing, std::int64_t count, std::int64_t width, std::string dtype,
                       std::uint8_t quantize, bool exact) {
        return Tokens{.routing = routing,
                      .count = count,
                      .width = width,
                      .dtype = std::move(dtype),
                      .quantize = static_cast<ExpertGroup::Quantize>(quantize),
                      .exact = exact};
      }))
      .def_readwrite("scale_words", &Tokens::scale_words)
      .def_readwrite("may_overflow", &Tokens::may_overflow)
      .def_readwrite("rows", &Tokens::rows)
      .def_readwrite("sms", &Tokens::sms)
      .def_readwrite("room_bytes", &Tokens::room_bytes);
  define_address(type, "room", &Tokens::room);
  define_address(type, "forward_handle", &Tokens::forward_handle);
  define_address(type, "labels", &Tokens::labels);
  define_address(type, "x", &Tokens::x);
  define_address(type, "scales", &Tokens::scales);
  define_address(type, "experts", &Tokens::experts);
  define_address(type, "weights", &Tokens::weights);
  define_address(type, "handle", &Tokens::handle);
  define_address(type, "counts", &Tokens::counts);
  define_address(type, "offsets", &Tokens::offsets);
  define_address(type, "ranges", &Tokens::ranges);
  define_address(type, "waits", &Tokens::waits);
}

void define_results(py::module_& module) {
  using Results = ExpertGroup::Results;
  py::class_<Results> type(module, "ExpertResults");
  type.def(py::init([](const ExpertGroup::Routing& routing, std::int64_t tokens, std::int64_t width, std::string dtype,
                       bool weighted) {
        return Results{
            .routing = routing, .width = width, .dtype = std::move(dtype), .weighted = weighted, .tokens = tokens};
      }))
      .def_readwrite("stride", &Results::stride)
      .def_readwrite("apart", &Results::apart)
      .def_readwrite("captured", &Results::captured)
      .def_readwrite("by_slot", &Results::by_slot)
      .def_readwrite("sms", &Results::sms)
      .def("set_gradient",
           [](Results& self, std::uint8_t gradient) { self.gradient = static_cast<ExpertGroup::Gradient>(gradient); })
      .def("set_bias",
           [](Results& self, std::size_t index, Address bias) { self.biases.at(index) = os::pointer(bias); });
  define_address(type, "rows", &Results::rows);
  define_address(type, "experts", &Results::experts);
  define_address(type, "weights", &Results::weights);
  define_address(type, "handle", &Results::handle);
  define_address(type, "waits", &Results::waits);
}

py::tuple await_tokens(ExpertGroup& self, int lane, Address stream) {
  const ExpertGroup::Rows rows = interruptibly([&] { return self.await_tokens(lane, os::pointer(stream)); });
  run_deferred();
  // The caller's own room has no keeper.
  const py::object place = rows.pooled && !rows.pooled->keeper ? py::bool_(true) : capsule_or_none(rows.pooled);
  return py::make_tuple(rows.count, place, rows.scales_offset, rows.counts, rows.overflowed);
}

void place_tokens(ExpertGroup& self, int lane, Address rows, Address scales, Address experts, Address weights,
                  Address tokens, bool scales_by_column, bool keeps_weights, Address stream) {
  self.place_tokens(lane,
                    {os::pointer(rows), os::pointer(scales), scales_by_column, os::pointer<std::int64_t>(experts),
                     os::pointer<float>(weights), keeps_weights, os::pointer<int>(tokens)},
                    os::pointer(stream));
}

void count_up(Address experts, std::int64_t tokens, std::int64_t top_k, int num_experts, int ranks, Address in_rank,
              Address per_rank, Address per_expert, Address counted, int device, Address stream) {
  ep::count_up({os::pointer<std::int64_t>(experts), tokens, top_k, num_experts, ranks, os::pointer<bool>(in_rank),
                os::pointer<int>(per_rank), os::pointer<int>(per_expert), os::pointer<std::int64_t>(counted)},
               device, os::pointer(stream));
}

py::dict facts(const ExpertGroup& self) {
  using namespace py::literals;
  const ExpertGroup::Facts found = interruptibly([&] { return self.facts(); });
  run_deferred();
  return py::dict("nodes"_a = found.nodes, "sms"_a = found.sms, "buffer_bytes"_a = found.buffer_bytes,
                  "proxy_commands"_a = found.proxy_commands, "masked"_a = found.masked,
                  "pool_bytes"_a = found.pool_bytes, "segment_bytes"_a = found.segment_bytes,
                  "in_flight"_a = found.in_flight, "endpoint"_a = dict_of(self.stats()));
}

}  // namespace

void define_experts(py::module_& module) {
  define_options(module);
  define_tokens(module);
  define_results(module);
  module.attr("MAX_EXPERTS") = ep::kMaxExperts;
  module.attr("MAX_TOP_K") = ep::kMaxTopK;
  module.def("count_up", count_up, Unlocked());
  module.def("idle_stream", [](int device) { return os::address_of(ep::idle_stream(device)); }, Unlocked());
  module.def("set_next_segment", [](Address address) { ep::set_next_segment(os::pointer(address)); });
  py::class_<ExpertGroup>(module, "ExpertGroup")
      .def(py::init([](const ExpertOptions& options, const py::handle& all_gather) {
        return interruptibly([&] { return std::make_unique<ExpertGroup>(options, with_gil(all_gather)); });
      }))
      .def(
          "send_tokens",
          [](ExpertGroup& self, const ExpertGroup::Tokens& tokens, bool fused, Address stream) {
            return self.send_tokens(tokens, fused, os::pointer(stream));
          },
          Unlocked())
      .def("await_tokens", await_tokens)
      .def("place_tokens", place_tokens, Unlocked())
      .def(
          "send_results",
          [](ExpertGroup& self, const ExpertGroup::Results& results, bool fused, Address stream) {
            return self.send_results(results, fused, os::pointer(stream));
          },
          Unlocked())
      .def(
          "set_mask",
          [](ExpertGroup& self, int rank, bool masked, Address stream) {
            self.set_mask(rank, masked, os::pointer(stream));
          },
          Unlocked())
      .def(
          "read_masks",
          [](ExpertGroup& self, Address masks, Address stream) {
            self.read_masks(os::pointer<int>(masks), os::pointer(stream));
          },
          Unlocked())
      .def(
          "handle_size",
          [](const ExpertGroup& self, const ExpertGroup::Routing& routing) {
            const auto [words, entries_at] = self.handle_size(routing);
            return std::pair(words, entries_at);
          },
          Unlocked())
      .def(
          "sum_results",
          [](ExpertGroup& self, int lane, Address output, Address stream) {
            self.sum_results(lane, os::pointer(output), os::pointer(stream));
          },
          Unlocked())
      .def(
          "abandon", [](ExpertGroup& self, Address stream) { self.abandon(os::pointer(stream)); }, Unlocked())
      .def("take_from_pool",
           [](ExpertGroup& self, std::uint64_t nbytes) {
             return capsule_or_none(interruptibly([&] { return self.take_from_pool(nbytes); }));
           })
      .def("check", &ExpertGroup::check, Unlocked())
      .def("facts", facts)
      .def("note_capture", &ExpertGroup::note_capture, Unlocked())
      .def("interrupt", &ExpertGroup::interrupt, Unlocked())
      .def("timeout", [](const ExpertGroup& self) { return std::chrono::duration<double>(self.timeout()).count(); })
      .def("is_nested", &ExpertGroup::is_nested)
      .def("ends_calls", &ExpertGroup::ends_calls)
      .def("rejoin",
           [](ExpertGroup& self, const ExpertOptions& options, const py::handle& all_gather) {
             interruptibly([&] { self.rejoin(options, with_gil(all_gather)); });
           })
      .def("leave", &ExpertGroup::leave, Unlocked())
      .def("close", [](ExpertGroup& self) {
        const bool released = interruptibly([&] { return self.close(); });
        run_deferred();
        return released;
      });
}

}  // namespace crossdock::python
