#include "bindings/python/holds.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "bindings/python/descriptions.h"

namespace crossdock::python {
namespace {

/// The offsets of fields in torch's C++ objects, which `find_fields` probes for.
struct Fields {
  std::size_t resizable;  ///< In a StorageImpl.
  std::size_t impl;       ///< In a Python tensor.
  std::size_t storage;    ///< In a TensorImpl.
  std::size_t offset;     ///< In a TensorImpl.
};

const Fields& fields() {
  static constinit std::optional<Fields> found;  // The GIL guards the variable.
  if (!found) {
    const auto [resizable, impl, storage, offset] = runtime().find_fields().cast<std::array<std::size_t, 4>>();
    found = {resizable, impl, storage, offset};
  }
  return *found;
}

template <class Value>
Value field_of(const void* object, std::size_t offset) {
  Value value;
  std::memcpy(static_cast<void*>(&value), static_cast<const char*>(object) + offset, sizeof(Value));
  return value;
}

struct HeldStorage {
  std::size_t holds = 0;
  char was_resizable = 0;
};

// The key is the StorageImpl. The GIL guards the map, which is never destroyed because holds may outlive statics.
std::unordered_map<char*, HeldStorage>& held_storages() {
  static auto* const all = new std::unordered_map<char*, HeldStorage>;
  return *all;
}

// Adds or removes the attributes that hide a storage's methods for moving its bytes. That affects every user of the
// storage, because torch keeps one Python object for each.
void set_guards(const py::handle& storage, bool present) {
  for (const auto& [name, guard] : py::reinterpret_borrow<py::dict>(runtime().guards)) {
    const auto method = py::reinterpret_steal<py::object>(present ? PyMethod_New(guard.ptr(), storage.ptr()) : nullptr);
    if (PyErr_Occurred() || PyObject_SetAttr(storage.ptr(), name.ptr(), method.ptr()) != 0) PyErr_Clear();
  }
}

// Returns null if the object has been collected.
py::object target_of(const py::weakref& reference) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* target = nullptr;
  PyWeakref_GetRef(reference.ptr(), &target);
  return py::reinterpret_steal<py::object>(target);
#else
  PyObject* target = PyWeakref_GET_OBJECT(reference.ptr());
  return py::reinterpret_borrow<py::object>(target == Py_None ? nullptr : target);
#endif
}

}  // namespace

TorchHold::Start TorchHold::Start::of(PyObject* tensor) {
  const Fields& where = fields();
  const auto* impl = field_of<const char*>(tensor, where.impl);
  return {field_of<char*>(impl, where.storage), field_of<std::int64_t>(impl, where.offset)};
}

TorchHold::Header TorchHold::header_of(PyObject* tensor) {
  return field_of<Header>(field_of<const char*>(tensor, fields().impl), fields().offset - kBytesBeforeOffset);
}

TorchHold::TorchHold(const py::handle& tensor, const TorchTensorInfo& info)
    : info_(info), tensor_(tensor), start_(Start::of(tensor.ptr())), header_(header_of(tensor.ptr())) {
  // Another thread may have assigned to `.data` since the tensor was described.
  static const py::handle impl = PyUnicode_InternFromString("_cdata");
  if (PyLong_AsVoidPtr(info.storage.attr(impl).ptr()) != start_.storage) {
    throw py::value_error("the tensor was given other memory during the call");
  }
  HeldStorage& held = held_storages()[start_.storage];
  if (held.holds++ > 0) return;
  held.was_resizable = std::exchange(start_.storage[fields().resizable], 0);
  set_guards(info_.storage, true);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has made each lookup that can throw
TorchHold::~TorchHold() {
  const py::error_scope keep_any_error;
  if (const auto held = held_storages().find(start_.storage); --held->second.holds == 0) {
    start_.storage[fields().resizable] = held->second.was_resizable;
    held_storages().erase(held);
    set_guards(info_.storage, false);
  }
  const py::object tensor = target_of(tensor_);
  if (!tensor || Start::of(tensor.ptr()) != start_) return;
  try {
    static const py::handle shape = PyUnicode_InternFromString("shape");
    if (!info_.shape.equal(tensor.attr(shape))) runtime().undo_refused_resize(tensor, info_.shape, info_.strides);
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("crossdock's release of a tensor");
  }
}

bool TorchHold::moved() const {
  const py::object tensor = target_of(tensor_);
  return tensor && Start::of(tensor.ptr()) != start_;
}

bool TorchHold::reinterpreted() const {
  const py::object tensor = target_of(tensor_);
  if (!tensor) return false;
  const Header header = header_of(tensor.ptr());
  if (header == header_ && std::cmp_less_equal(PyTuple_GET_SIZE(info_.shape.ptr()), kInlineAxes)) return false;
  if (!std::equal(header.end() - kDtypeBytes, header.end(), header_.end() - kDtypeBytes)) return true;
  const TorchTensorInfo before = info_;  // Copied, because the Python code below may destroy this hold.
  const py::object shape = tensor.attr("shape");
  const py::object strides = tensor.attr("stride")();
  if (shape.equal(before.shape) && strides.equal(before.strides)) return false;
  return !TensorType{.axes = torch_axes(shape, strides, 1)}.row_major() ||
         !TensorType{.axes = torch_axes(before.shape, before.strides, 1)}.row_major();
}

BufferHold::Export::Export(const py::handle& object, int flags) {
  if (PyObject_GetBuffer(object.ptr(), &view, flags) != 0) throw py::error_already_set();
}

BufferHold::BufferHold(const py::handle& object, int flags) : exported_(object, flags) { hold_owner(object); }

// Follows a chain of views to the object that owns the memory. A memoryview exports the buffer of its base, which keeps
// the base in place. A numpy array only refers to its base, so the base needs a hold of its own.
void BufferHold::hold_owner(const py::handle& object) {
  constexpr int kLongestChain = 64;
  auto viewed = py::reinterpret_borrow<py::object>(object);
  bool exported = true;
  for (int step = 0; step < kLongestChain && viewed && !viewed.is_none(); ++step) {
    if (py::isinstance<py::array>(viewed)) {
      py::object base = py::reinterpret_borrow<py::array>(viewed).base();
      // numpy never resizes an array that has a weak reference, whatever `refcheck` says.
      if (!base) array_ = py::weakref(py::handle(viewed));
      viewed = std::move(base);
      exported = false;
    } else if (PyMemoryView_Check(viewed.ptr())) {
      // Whoever can reach a memoryview can release it, unless it has an export of its own.
      if (!exported && !buffer_) buffer_ = std::make_unique<Export>(viewed, PyBUF_STRIDES);
      viewed = py::reinterpret_borrow<py::object>(PyMemoryView_GET_BASE(viewed.ptr()));
      exported = true;
    } else if (PyObject_CheckBuffer(viewed.ptr()) != 0) {
      if (!exported) buffer_ = std::make_unique<Export>(viewed, PyBUF_STRIDES);
      return;
    } else if (const auto info = TorchTensorInfo::of(viewed)) {
      tensor_ = std::make_unique<TorchHold>(viewed, *info);
      return;
    } else {
      viewed = py::getattr(viewed, "base", py::none());  // `as_strided` puts such an object between two arrays.
    }
  }
}

}  // namespace crossdock::python
