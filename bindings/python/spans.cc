// Defines the spans (Span, Region, RemoteSpan and Remote).

#include <pybind11/stl.h>

#include "bindings/python/convert.h"
#include "bindings/python/dlpack.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

using namespace py::literals;

template <class AnySpan>
AnySpan slice(const AnySpan& span, const py::handle& key) {
  const auto bounds = bounds_of(key, span.value.nbytes());
  return span.derive([&] { return span.value.slice(bounds.first, bounds.second); });
}

constexpr Parameters<5> kBlocks{
    "blocks",
    {"ids", "size", "stride", "offset", "axes"},
    2,
    4,
    "blocks($self, ids, size, stride=None, offset=0, *, axes=())\n--\n\n"
    "Selects `size` bytes at `offset + id * stride` for each id in turn. The stride is `size` by default. With `axes`, "
    "each block is a grid with `size` bytes at each point. An axis is a count and a stride, and the slowest comes "
    "first."};

std::vector<Axis> axes_of(const py::handle& pairs) {
  std::vector<Axis> axes;
  for (const py::handle item : py::tuple(py::reinterpret_borrow<py::object>(pairs))) {
    if (!PySequence_Check(item.ptr()) || py::len(item) != 2) {
      throw py::type_error("each axis must be a pair of a count and a stride");
    }
    const auto pair = py::reinterpret_borrow<py::sequence>(item);
    axes.push_back({unsigned_of(pair[0], "an axis's count"), unsigned_of(pair[1], "an axis's stride")});
  }
  return axes;
}

template <class AnySpan>
py::object blocks(py::handle self, const Arguments<5>& arguments) {
  const auto& [ids, size, stride, offset, axes] = arguments;
  const AnySpan& span = value_in<AnySpan>(self);
  BlockShape shape{.size = unsigned_of(size, "size")};
  if (!stride.is_none()) shape.stride = unsigned_of(stride, "stride");
  if (!offset.is_none()) shape.offset = unsigned_of(offset, "offset");
  if (!axes.is_none()) shape.axes = axes_of(axes);
  const Integers numbers(ids, "ids");
  return box([&] { return span.derive([&] { return span.value.blocks(numbers.view(), shape); }); });
}

template <class AnySpan>
AnySpan segments(const AnySpan& span, const py::handle& offsets, const py::handle& lengths) {
  return span.derive(
      [&] { return span.value.segments(Integers(offsets, "offsets").view(), Integers(lengths, "lengths").view()); });
}

template <class AnySpan>
BoxedClass<AnySpan> define_span(py::module_& module, const char* name, const char* doc) {
  BoxedClass<AnySpan> type(module, name, doc);
  define_fast_method<kBlocks, blocks<AnySpan>>(type.handle());
  return type.def_property_readonly("nbytes", [](const AnySpan& span) { return span.value.nbytes(); })
      .def("__getitem__", slice<AnySpan>)
      .def("segments", segments<AnySpan>, "offsets"_a, "lengths"_a, "Selects `lengths[i]` bytes at each `offsets[i]`.")
      .def("__repr__", [](const AnySpan& span) {
        const Layout& layout = span.value.layout();
        return fmt::format("<{} of {} bytes in {} segment{}>", type_name(box_of(span)), group_digits(layout.nbytes()),
                           group_digits(layout.runs()), layout.runs() == 1 ? "" : "s");
      });
}

// A view keeps the memory alive, so that closing the region can't free it. A view does not refer to the Region object,
// because registering such a view would give the endpoint a reference to itself.
int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  try {
    const Memory memory = unbox<PyRegion>(self)->region().memory();
    if (memory.place.on_gpu()) throw py::buffer_error("the region is on a GPU; view it with torch.from_dlpack");
    const py::capsule owner(new std::shared_ptr<void>(memory.keeper),
                            [](void* kept) { delete static_cast<std::shared_ptr<void>*>(kept); });
    return PyBuffer_FillInfo(view, owner.ptr(), memory.data, static_cast<Py_ssize_t>(memory.nbytes),
                             memory.read_only ? 1 : 0, flags);
  } catch (const std::exception& error) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, error.what());
    return -1;
  }
}

py::object region_to_dlpack(const PyRegion& self, const py::handle& /*stream*/, const py::object& max_version,
                            const py::object& device, const py::object& copy) {
  const Memory memory = self.region().memory();
  if (copy.is(py::bool_(true)) || (!device.is_none() && !py::tuple(device).equal(dlpack_device(memory.place)))) {
    throw py::buffer_error("a region can be viewed where it is, not copied");
  }
  return to_capsule(memory, !max_version.is_none() && py::tuple(max_version)[0].cast<int>() >= 1);
}

template <class Class, class Close>
void make_closable(Class& type, const Close& close, const char* doc) {
  const auto method = [close](const typename Class::type& self) { close_and_release([&] { close(self); }); };
  type.def("close", method, doc)
      .def("__enter__", [](py::object self) { return self; })
      .def("__exit__", [method](const typename Class::type& self, const py::args& raised) {
        close_on_exit(raised, [&] { method(self); });
      });
}

void define_region(py::module_& module, py::handle base) {
  BoxedClass<PyRegion> region(
      module, "crossdock.Region",
      "Registered memory. A region lives until it or its endpoint is closed, or nothing uses it.", base,
      {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}});
  // The interpreter specializes a call only if the method is the object's own class's, and not inherited.
  define_fast_method<kBlocks, blocks<PySpan>>(region.handle());
  region.def_property_readonly("device", [](const PyRegion& self) { return self.region().place().name(); })
      .def_property_readonly("closed", [](const PyRegion& self) { return self.region().closed(); })
      .def("__dlpack__", region_to_dlpack, py::kw_only(), "stream"_a = py::none(), "max_version"_a = py::none(),
           "dl_device"_a = py::none(), "copy"_a = py::none())
      .def("__dlpack_device__", [](const PyRegion& self) { return dlpack_device(self.region().place()); })
      // numpy calls __array__ only after the buffer protocol has failed, and would otherwise hide that error.
      .def("__array__", [](const py::object& self, const py::args&, const py::kwargs&) {
        return py::module_::import("numpy").attr("asarray")(py::memoryview(self));
      });
  make_closable(
      region, [](const PyRegion& self) { self.region().close(); },
      "Cancels the region's transfers, and revokes every ticket that covers the region.");
}

PyRemoteSpan remote_item(const PyRemote& self, const py::handle& key) {
  if (!PyUnicode_Check(key.ptr())) return slice<PyRemoteSpan>(self, key);
  const auto name = key.cast<std::string_view>();
  const Remote remote = self.remote();
  std::optional<RemoteSpan> part = remote.named_span(name);
  if (!part) throw py::key_error(fmt::format("the ticket has no span named '{}'", printable(name)));
  return {{}, std::move(*part), self.endpoint, std::string(remote.description(name))};
}

void define_remote(py::module_& module, py::handle base) {
  BoxedClass<PyRemote> remote(module, "crossdock.Remote", "An opened ticket.", base);
  define_fast_method<kBlocks, blocks<PyRemoteSpan>>(remote.handle());
  remote.def("__getitem__", remote_item)
      .def_property_readonly("names",
                             [](const PyRemote& self) {
                               py::list names;
                               for (const auto& [name, span] : self.remote().named_spans()) names.append(text_of(name));
                               return names;
                             })
      .def_property_readonly("access", [](const PyRemote& self) {
        const Access access = self.remote().access();
        return fmt::format("{}{}", access != Access::write ? "r" : "", access != Access::read ? "w" : "");
      });
  make_closable(
      remote, [](const PyRemote& self) { self.remote().close(); },
      "Cancels the remote's transfers. The ticket stays valid.");
}

}  // namespace

void define_spans(py::module_& module) {
  define_region(
      module,
      define_span<PySpan>(module, "crossdock.Span", "A scatter-gather list of this process's memory.").handle());
  auto remote_span =
      define_span<PyRemoteSpan>(module, "crossdock.RemoteSpan", "A scatter-gather list of a peer's memory.");
  remote_span.def_property_readonly("peer", [](const PyRemoteSpan& span) { return PyPeer{peer_of(span.value)}; });
  define_remote(module, remote_span.handle());
}

}  // namespace crossdock::python
