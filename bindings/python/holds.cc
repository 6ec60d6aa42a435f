#include "bindings/python/holds.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <unordered_map>
#include <utility>

namespace crossdock::python {
namespace {

/// Offsets in torch's objects, from `find_fields`.
struct Fields {
  std::size_t resizable;  ///< In a StorageImpl.
  std::size_t impl;       ///< In a Python tensor.
  std::size_t storage;    ///< In a TensorImpl, as is the next.
  std::size_t offset;
};

const Fields& fields() {
  static constinit std::optional<Fields> found;  // guarded by the GIL
  if (!found) {
    const auto [resizable, impl, storage, offset] = helpers().find_fields().cast<std::array<std::size_t, 4>>();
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

// By StorageImpl. Guarded by the GIL, and never destroyed.
std::unordered_map<char*, HeldStorage>& held_storages() {
  static auto* const all = new std::unordered_map<char*, HeldStorage>;
  return *all;
}

// Sets each guard as an attribute of the storage, or removes it. Python keeps one object for each storage.
void set_guards(const py::handle& storage, bool present) {
  for (const auto& [name, guard] : py::reinterpret_borrow<py::dict>(helpers().guards)) {
    const auto method = py::reinterpret_steal<py::object>(present ? PyMethod_New(guard.ptr(), storage.ptr()) : nullptr);
    if (PyErr_Occurred() || PyObject_SetAttr(storage.ptr(), name.ptr(), method.ptr()) != 0) PyErr_Clear();
  }
}

bool is_row_major(const py::handle& shape, const py::handle& strides) {
  std::int64_t expected = 1;
  for (Py_ssize_t axis = PyTuple_GET_SIZE(shape.ptr()); axis-- > 0;) {
    const auto count = py::handle(PyTuple_GET_ITEM(shape.ptr(), axis)).cast<std::int64_t>();
    if (count > 1 && py::handle(PyTuple_GET_ITEM(strides.ptr(), axis)).cast<std::int64_t>() != expected) return false;
    expected *= count;
  }
  return true;
}

// Null if it has gone.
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

TorchHold::TorchHold(const py::handle& tensor, const TorchFacts& facts)
    : facts_(facts), tensor_(tensor), start_(Start::of(tensor.ptr())), header_(header_of(tensor.ptr())) {
  // Another thread may have assigned to `.data` since the facts were taken.
  static const py::handle impl = PyUnicode_InternFromString("_cdata");
  if (PyLong_AsVoidPtr(facts.storage.attr(impl).ptr()) != start_.storage) {
    throw py::value_error("the tensor was given other memory during the call");
  }
  HeldStorage& held = held_storages()[start_.storage];
  if (held.holds++ > 0) return;
  held.was_resizable = std::exchange(start_.storage[fields().resizable], 0);
  set_guards(facts_.storage, true);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has made each lookup that can throw
TorchHold::~TorchHold() {
  const py::error_scope keep_any_error;
  if (const auto held = held_storages().find(start_.storage); --held->second.holds == 0) {
    start_.storage[fields().resizable] = held->second.was_resizable;
    held_storages().erase(held);
    set_guards(facts_.storage, false);
  }
  const py::object tensor = target_of(tensor_);
  if (!tensor || Start::of(tensor.ptr()) != start_) return;
  try {
    static const py::handle shape = PyUnicode_InternFromString("shape");
    if (!facts_.shape.equal(tensor.attr(shape))) helpers().undo_refused_resize(tensor, facts_.shape, facts_.strides);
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
  if (header == header_ && std::cmp_less_equal(PyTuple_GET_SIZE(facts_.shape.ptr()), kInlineAxes)) return false;
  if (!std::equal(header.end() - kDtypeBytes, header.end(), header_.end() - kDtypeBytes)) return true;
  const TorchFacts then = facts_;  // Python code may end this hold.
  const py::object shape = tensor.attr("shape");
  const py::object strides = tensor.attr("stride")();
  if (shape.equal(then.shape) && strides.equal(then.strides)) return false;
  return !is_row_major(shape, strides) || !is_row_major(then.shape, then.strides);
}

BufferHold::Export::Export(const py::handle& object, int flags) {
  if (PyObject_GetBuffer(object.ptr(), &view, flags) != 0) throw py::error_already_set();
}

BufferHold::BufferHold(const py::handle& object, int flags) : exported_(object, flags) { hold_owner(object); }

// An array has only a reference to what it views, where a memoryview has an export.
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
    } else if (const auto facts = TorchFacts::of(viewed)) {
      tensor_ = std::make_unique<TorchHold>(viewed, *facts);
      return;
    } else {
      viewed = py::getattr(viewed, "base", py::none());  // what `as_strided` puts between two arrays
    }
  }
}

}  // namespace crossdock::python
