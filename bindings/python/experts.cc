// crossdock.ep is the public face of this. It checks the tensors whose addresses come here.

#include "crossdock/experts.h"

#include <pybind11/stl.h>

#include "bindings/python/dlpack.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/tensors.h"
#include "engine/os/system.h"

namespace crossdock::python {
namespace {

using Address = std::uint64_t;
using Unlocked = py::call_guard<WithoutGil>;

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
      .def("set_endpoint", [](Options& self, const py::handle& device, std::optional<std::string> listen,
                              std::optional<std::vector<std::string>> transports, const py::handle& timeout) {
        self.place = place_of(device);
        self.endpoint = {.listen = std::move(listen), .transports = std::move(transports)};
        if (!timeout.is_none()) self.endpoint.timeout = patience_of(timeout);
      });
}

int send_tokens(ExpertGroup& self, Address x, std::int64_t count, Address experts, Address weights, bool quantize,
                bool exact, Address handle, Address counts, Address offsets, bool fused, Address stream) {
  return self.send_tokens(
      {os::pointer(x), count, os::pointer<std::int64_t>(experts), os::pointer<float>(weights), quantize, exact,
       os::pointer<int>(handle), os::pointer<int>(counts), os::pointer<int>(offsets)},
      fused, os::pointer(stream));
}

py::tuple await_tokens(ExpertGroup& self, int lane, Address stream) {
  const ExpertGroup::Rows rows = without_gil([&] { return self.await_tokens(lane, os::pointer(stream)); });
  catch_up();
  return py::make_tuple(rows.count, capsule_or_none(rows.pooled), rows.scales_offset);
}

void place_tokens(ExpertGroup& self, int lane, Address rows, Address scales, Address experts, Address weights,
                  Address stream) {
  self.place_tokens(
      lane, {os::pointer(rows), os::pointer(scales), os::pointer<std::int64_t>(experts), os::pointer<float>(weights)},
      os::pointer(stream));
}

int send_results(ExpertGroup& self, Address rows, std::int64_t count, std::int64_t width, std::string dtype,
                 bool weighted, Address handle, std::int64_t tokens, bool fused, Address stream) {
  return self.send_results(
      {os::pointer(rows), count, width, std::move(dtype), weighted, os::pointer<int>(handle), tokens}, fused,
      os::pointer(stream));
}

py::dict facts(const ExpertGroup& self) {
  using namespace py::literals;
  const ExpertGroup::Facts found = without_gil([&] { return self.facts(); });
  catch_up();
  return py::dict("nodes"_a = found.nodes, "sms"_a = found.sms, "handle_words"_a = found.handle_words,
                  "entries_at"_a = found.entries_at, "buffer_bytes"_a = found.buffer_bytes,
                  "proxy_commands"_a = found.proxy_commands, "masked"_a = found.masked,
                  "endpoint"_a = dict_of(self.stats()));
}

}  // namespace

void define_experts(py::module_& module) {
  define_options(module);
  py::class_<ExpertGroup>(module, "ExpertGroup")
      .def(py::init([](const ExpertOptions& options, const py::handle& all_gather) {
        return without_gil([&] { return std::make_unique<ExpertGroup>(options, with_gil(all_gather)); });
      }))
      .def("send_tokens", send_tokens, Unlocked())
      .def("await_tokens", await_tokens)
      .def("place_tokens", place_tokens, Unlocked())
      .def("send_results", send_results, Unlocked())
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
             return capsule_or_none(without_gil([&] { return self.take_from_pool(nbytes); }));
           })
      .def("check", &ExpertGroup::check, Unlocked())
      .def("facts", facts)
      .def("note_capture", &ExpertGroup::note_capture, Unlocked())
      .def("rejoin", [](ExpertGroup& self,
                        const py::handle& all_gather) { without_gil([&] { self.rejoin(with_gil(all_gather)); }); })
      .def("leave", &ExpertGroup::leave, Unlocked())
      .def("close", [](ExpertGroup& self) {
        without_gil([&] { self.close(); });
        catch_up();
      });
}

}  // namespace crossdock::python
