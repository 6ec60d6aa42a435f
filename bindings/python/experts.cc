// The native side of crossdock.ep. Tensors arrive here as bare addresses, which that package has already checked.

#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include "bindings/python/convert.h"
#include "bindings/python/dlpack.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/tensors.h"
#include "engine/ep/dispatch_layout.h"
#include "engine/ep/group.h"
#include "engine/ep/torch_allocator.h"
#include "engine/os/system.h"

namespace crossdock::python {
namespace {

using Address = std::uint64_t;
using ep::AllGather;
using ep::CombineCall;
using ep::DispatchCall;
using ep::ExpertGroup;

/// A call guard that does what `interruptibly` does: it releases the GIL, and lets Ctrl-C end the call's waits.
struct Interruptible {
  WithoutGil released;
  InterruptScope scope{[this] { released.check_signals(); }};
};
using ReleaseGil = py::call_guard<Interruptible>;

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
  using Options = ep::GroupOptions;
  py::class_<Options>(module, "ExpertOptions")
      .def(py::init<>())
      .def_readwrite("rank", &Options::rank)
      .def_readwrite("num_experts", &Options::num_experts)
      .def_readwrite("hidden", &Options::hidden)
      .def_readwrite("row_bytes", &Options::row_bytes)
      .def_readwrite("top_k", &Options::top_k)
      .def_readwrite("max_tokens", &Options::max_tokens)
      .def_readwrite("dtype", &Options::dtype)
      .def_readwrite("align", &Options::align)
      .def_readwrite("fp8", &Options::fp8)
      .def_readwrite("expand", &Options::expand)
      .def_readwrite("mask_failures", &Options::mask_failures)
      .def_readwrite("max_sms", &Options::max_sms)
      .def_readwrite("pool_bytes", &Options::pool_bytes)
      .def_readwrite("buffer_bytes", &Options::buffer_bytes)
      .def_readwrite("slab_tokens", &Options::slab_tokens)
      .def_readwrite("relay", &Options::relay)
      .def_readwrite("node", &Options::node)
      .def_readwrite("argument_error", &Options::argument_error)
      .def("set_late_timeout",
           [](Options& self, const py::handle& timeout) {
             constexpr Duration kYear = std::chrono::days(365);
             self.late_timeout = std::min(timeout_of(timeout), kYear);
           })
      .def("set_endpoint", [](Options& self, const py::handle& device, std::optional<std::string> listen,
                              TextOrList transports, const py::handle& timeout) {
        self.place = place_of(device);
        self.endpoint = {.listen = std::move(listen), .transports = list_of(std::move(transports))};
        if (!timeout.is_none()) self.endpoint.timeout = timeout_of(timeout);
      });
}

void define_enums(py::module_& module) {
  py::native_enum<ep::Element>(module, "Element", "enum.IntEnum")
      .value("BFLOAT16", ep::Element::bf16)
      .value("FLOAT16", ep::Element::fp16)
      .value("FLOAT32", ep::Element::fp32)
      .value("BYTE", ep::Element::byte)
      .finalize();
  py::native_enum<ep::Fp8Mode>(module, "Fp8Mode", "enum.IntEnum")
      .value("NONE", ep::Fp8Mode::none)
      .value("FLOAT_SCALES", ep::Fp8Mode::float_scales)
      .value("POWER_OF_TWO_SCALES", ep::Fp8Mode::power_of_two_scales)
      .value("UE8M0_SCALES", ep::Fp8Mode::ue8m0_scales)
      .finalize();
  py::native_enum<ep::Gradient>(module, "Gradient", "enum.IntEnum")
      .value("NONE", ep::Gradient::none)
      .value("OF_TOKENS", ep::Gradient::of_tokens)
      .value("OF_WEIGHTS", ep::Gradient::of_weights)
      .finalize();
}

/// Lets Python get and set a pointer field as a number.
template <class Struct, class Base, class Value>
void define_address(py::class_<Struct>& type, const char* name, Value* Base::* field) {
  type.def_property(
      name, [field](const Struct& self) { return os::address_of(self.*field); },
      [field](Struct& self, Address address) { self.*field = os::pointer<Value>(address); });
}

/// Defines the class with the fields of ep::Call. The constructor takes those that every call sets, since one call into
/// C++ costs less than one for each field.
template <class CallType>
py::class_<CallType> define_call(py::module_& module, const char* name) {
  py::class_<CallType> type(module, name);
  type.def(py::init([](Address input, ep::Element element, int tokens, int width, Address handle, bool single_phase) {
        CallType call;
        call.input = os::pointer<const char>(input);
        call.element = element;
        call.tokens = tokens;
        call.width = width;
        call.handle = os::pointer<int>(handle);
        call.single_phase = single_phase;
        return call;
      }))
      .def_readwrite("sms", &ep::Call::sms);
  define_address(type, "experts", &ep::Call::experts);
  define_address(type, "weights", &ep::Call::weights);
  define_address(type, "wait_ns", &ep::Call::wait_ns);
  return type;
}

void define_calls(py::module_& module) {
  py::class_<ep::Routing>(module, "ExpertRouting")
      .def(py::init<std::int64_t, std::int64_t, std::int64_t, bool, std::int64_t, bool>());

  auto dispatch = define_call<DispatchCall>(module, "DispatchCall");
  dispatch.def_readwrite("fp8", &DispatchCall::fp8)
      .def_readwrite("exact", &DispatchCall::exact)
      .def_readwrite("may_overflow", &DispatchCall::may_overflow)
      .def_readwrite("keep_remote_weights", &DispatchCall::keep_remote_weights)
      .def_readwrite("rows", &DispatchCall::rows)
      .def_readwrite("scale_bytes", &DispatchCall::scale_bytes)
      .def_readwrite("segment_bytes", &DispatchCall::segment_bytes);
  define_address(dispatch, "input_scales", &DispatchCall::input_scales);
  define_address(dispatch, "labels", &DispatchCall::labels);
  define_address(dispatch, "forward_handle", &DispatchCall::forward_handle);
  define_address(dispatch, "segment", &DispatchCall::segment);
  define_address(dispatch, "counts", &DispatchCall::counts);
  define_address(dispatch, "offsets", &DispatchCall::offsets);
  define_address(dispatch, "source_ranges", &DispatchCall::source_ranges);

  define_call<CombineCall>(module, "CombineCall")
      .def_readwrite("weighted", &CombineCall::weighted)
      .def_readwrite("per_expert_rows", &CombineCall::per_expert_rows)
      .def_readwrite("order_by_last_entry", &CombineCall::order_by_last_entry)
      .def_readwrite("captured", &CombineCall::captured)
      .def_readwrite("gradient", &CombineCall::gradient)
      .def_readwrite("most_tokens", &CombineCall::most_tokens)
      .def_readwrite("input_rows", &CombineCall::input_rows)
      .def_readwrite("input_stride", &CombineCall::input_stride)
      .def("set_bias", [](CombineCall& self, std::size_t index, Address bias) {
        if (index >= std::size(self.biases)) throw py::index_error("a combine has at most two biases");
        self.biases[index] = os::pointer<const char>(bias);
      });
}

/// Binds a method whose last parameter is a CUDA stream, which Python passes as a number.
template <class Result, class First, class Second>
auto on_stream(Result (ExpertGroup::*method)(First, Second, void*)) {
  return [method](ExpertGroup& self, First first, const Second& second, Address stream) {
    return (self.*method)(first, second, os::pointer(stream));
  };
}

py::tuple await_tokens(ExpertGroup& self, int slot, Address stream) {
  const ep::ReceivedRows rows = interruptibly([&] { return self.await_tokens(slot, os::pointer(stream)); });
  run_deferred();
  // True stands for the caller's own segment, which the pool does not keep alive.
  const py::object pooled = rows.pooled && !rows.pooled->keeper ? py::bool_(true) : capsule_or_none(rows.pooled);
  return py::make_tuple(rows.count, pooled, rows.scales_offset, rows.counts, rows.most_tokens, rows.overflowed);
}

void place_tokens(ExpertGroup& self, int slot, Address rows, Address scales, Address experts, Address weights,
                  Address source_tokens, Address stream) {
  self.place_tokens(slot,
                    {os::pointer<char>(rows), os::pointer<char>(scales), os::pointer<std::int64_t>(experts),
                     os::pointer<float>(weights), os::pointer<int>(source_tokens)},
                    os::pointer(stream));
}

void compute_dispatch_layout(Address experts, std::int64_t tokens, std::int64_t top_k, int num_experts, int ranks,
                             Address in_rank, Address per_rank, Address per_expert, Address valid_experts, int device,
                             Address stream) {
  ep::compute_dispatch_layout(
      {os::pointer<std::int64_t>(experts), tokens, top_k, num_experts, ranks, os::pointer<bool>(in_rank),
       os::pointer<int>(per_rank), os::pointer<int>(per_expert), os::pointer<std::int64_t>(valid_experts)},
      device, os::pointer(stream));
}

/// Returns the handle's words, and the arguments of `Tensor.as_strided` for each of its views.
py::tuple handle_layout(const ExpertGroup& self, const ep::Routing& routing) {
  using namespace py::literals;
  const ep::HandleLayout layout = interruptibly([&] { return self.handle_layout(routing); });
  const auto strided = [](const ep::HandleLayout::View& view) {
    return py::make_tuple(view.shape, view.strides, view.offset);
  };
  return py::make_tuple(layout.words,
                        py::dict("tokens"_a = strided(layout.tokens), "experts"_a = strided(layout.experts),
                                 "rows"_a = strided(layout.rows), "weights"_a = strided(layout.weights)));
}

py::dict group_info(const ExpertGroup& self) {
  using namespace py::literals;
  const ep::GroupInfo info = interruptibly([&] { return self.info(); });
  run_deferred();
  return py::dict("nodes"_a = info.nodes, "sms"_a = info.sms, "buffer_bytes"_a = info.buffer_bytes,
                  "proxy_commands"_a = info.proxy.messages, "proxy_bytes"_a = info.proxy.bytes,
                  "nic_targets"_a = info.proxy.nic_targets, "failovers"_a = info.proxy.failovers,
                  "heartbeats"_a = info.proxy.heartbeats, "masked"_a = info.masked, "pool_bytes"_a = info.pool_bytes,
                  "segment_bytes"_a = info.segment_bytes, "may_stream"_a = info.may_stream,
                  "in_flight"_a = info.in_flight, "in_place_combines"_a = info.in_place_combines,
                  "relay"_a = info.relay ? std::optional(info.relay->on_gpu() ? "gpu" : "host") : std::nullopt,
                  "endpoint"_a = dict_of(self.stats()));
}

}  // namespace

void define_experts(py::module_& module) {
  define_options(module);
  define_enums(module);
  define_calls(module);
  module.attr("MAX_EXPERTS") = ep::kMaxExperts;
  module.attr("MAX_TOP_K") = ep::kMaxTopK;
  module.attr("SCALE_CHANNELS") = ep::kScaleChannels;
  module.def("compute_dispatch_layout", compute_dispatch_layout, ReleaseGil());
  module.def("idle_stream", [](int device) { return os::address_of(ep::idle_stream(device)); }, ReleaseGil());
  module.def("set_next_segment", [](Address address) { ep::set_next_segment(os::pointer(address)); });
  py::class_<ExpertGroup>(module, "ExpertGroup")
      .def(py::init([](const ep::GroupOptions& options, const py::handle& all_gather) {
        return interruptibly([&] { return std::make_unique<ExpertGroup>(options, with_gil(all_gather)); });
      }))
      .def("send_tokens", on_stream(&ExpertGroup::send_tokens), ReleaseGil())
      .def("await_tokens", await_tokens)
      .def("place_tokens", place_tokens, ReleaseGil())
      .def("send_results", on_stream(&ExpertGroup::send_results), ReleaseGil())
      .def(
          "sum_results",
          [](ExpertGroup& self, int slot, Address output, Address stream) {
            self.sum_results(slot, os::pointer(output), os::pointer(stream));
          },
          ReleaseGil())
      .def(
          "unsent",
          [](const ExpertGroup& self, int slot) {
            const ep::Unsent unsent = self.unsent(slot);
            return std::pair(unsent.holds_input, unsent.holds_up_peers);
          },
          ReleaseGil())
      .def(
          "abandon", [](ExpertGroup& self, Address stream) { self.abandon(os::pointer(stream)); }, ReleaseGil())
      .def("set_mask", on_stream(&ExpertGroup::set_mask), ReleaseGil())
      .def(
          "read_masks",
          [](ExpertGroup& self, Address masks, Address stream) {
            self.read_masks(os::pointer<int>(masks), os::pointer(stream));
          },
          ReleaseGil())
      .def("handle_layout", handle_layout)
      .def("take_from_pool",
           [](ExpertGroup& self, std::uint64_t nbytes) {
             return capsule_or_none(interruptibly([&] { return self.take_from_pool(nbytes); }));
           })
      .def("check", &ExpertGroup::check, ReleaseGil())
      .def("info", group_info)
      .def("mark_captured", &ExpertGroup::mark_captured, ReleaseGil())
      .def("interrupt", &ExpertGroup::interrupt, ReleaseGil())
      .def("timeout", [](const ExpertGroup& self) { return std::chrono::duration<double>(self.timeout()).count(); })
      .def("in_signal_handler", &ExpertGroup::in_signal_handler)
      .def("is_close_pending", &ExpertGroup::is_close_pending)
      .def("rejoin",
           [](ExpertGroup& self, const ep::GroupOptions& options, const py::handle& all_gather) {
             interruptibly([&] { self.rejoin(options, with_gil(all_gather)); });
           })
      .def("regroup", &ExpertGroup::regroup, ReleaseGil())
      .def("departures", &ExpertGroup::departures, ReleaseGil())
      .def("leave", &ExpertGroup::leave, ReleaseGil())
      .def("close", [](ExpertGroup& self) {
        const bool released = interruptibly([&] { return self.close(); });
        run_deferred();
        return released;
      });
}

}  // namespace crossdock::python
