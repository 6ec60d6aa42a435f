#include "bindings/python/convert.h"

#include <pybind11/numpy.h>

#include "bindings/python/runtime.h"
#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

// An item of a torch or numpy mask converts to an integer, so only its dtype shows that it is a bool.
bool has_bool_dtype(const py::handle& value) {
  static const py::handle dtype = PyUnicode_InternFromString("dtype");
  const py::object type = py::getattr(value, dtype, py::none());
  if (py::isinstance<py::dtype>(type)) return py::reinterpret_borrow<py::dtype>(type).kind() == 'b';
  return std::string(py::str(type)).ends_with("bool");
}

py::object index_of(const py::handle& value, const char* what) {
  if (PyLong_CheckExact(value.ptr())) return py::reinterpret_borrow<py::object>(value);
  if (PyBool_Check(value.ptr()) || !PyIndex_Check(value.ptr())) {
    throw py::type_error(fmt::format("{} must be an integer, not {}", what, type_name(value)));
  }
  auto number = py::reinterpret_steal<py::object>(PyNumber_Index(value.ptr()));
  if (!number) throw py::error_already_set();
  int overflow = 0;
  const long small = PyLong_AsLongAndOverflow(number.ptr(), &overflow);
  if ((small == 0 || small == 1) && has_bool_dtype(value)) {
    throw py::type_error(fmt::format("{} must be an integer, not a bool; nonzero() gives the indices of a mask", what));
  }
  return number;
}

void require_bytes(const py::handle& value, const char* what) {
  if (!PyBytes_Check(value.ptr()) && !PyByteArray_Check(value.ptr()) && !PyMemoryView_Check(value.ptr())) {
    throw py::type_error(fmt::format("{} must be bytes, not {}", what, type_name(value)));
  }
}

[[gnu::noinline]] std::uint64_t convert_to_unsigned(const py::handle& value, const char* what) {
  const py::object number = index_of(value, what);
  const std::uint64_t result = PyLong_AsUnsignedLongLong(number.ptr());
  if (result == ~std::uint64_t{0} && PyErr_Occurred()) {
    PyErr_Clear();
    throw py::value_error(fmt::format("{} must {}", what, number < py::int_(0) ? "not be negative" : "be below 2**64"));
  }
  return result;
}

}  // namespace

py::str text_of(std::string_view bytes) {
  return py::reinterpret_steal<py::str>(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

std::string type_name(const py::handle& value) { return Py_TYPE(value.ptr())->tp_name; }

py::bytes bytes_of(const py::handle& value, const char* what) {
  require_bytes(value, what);
  auto bytes = py::reinterpret_steal<py::bytes>(PyBytes_FromObject(value.ptr()));
  if (!bytes) throw py::error_already_set();
  return bytes;
}

std::string notification_of(const py::handle& value, const char* what) {
  require_bytes(value, what);
  const auto nbytes = PyMemoryView_Check(value.ptr()) ? value.attr("nbytes").cast<std::size_t>() : py::len(value);
  if (nbytes > limits::kNotificationBytes) {
    throw py::value_error(
        fmt::format("{} has {} bytes, and a notification may have at most {}; write large data instead", what,
                    group_digits(nbytes), group_digits(limits::kNotificationBytes)));
  }
  return bytes_of(value, what);
}

std::uint64_t unsigned_of(const py::handle& value, const char* what) {
  if (PyLong_CheckExact(value.ptr())) {
    int overflow = 0;
    const long number = PyLong_AsLongAndOverflow(value.ptr(), &overflow);
    if (number >= 0) return static_cast<std::uint64_t>(number);  // An overflow gives -1.
  }
  return convert_to_unsigned(value, what);
}

std::pair<std::uint64_t, std::uint64_t> bounds_of(const py::handle& key, std::uint64_t nbytes) {
  if (!PySlice_Check(key.ptr()))
    throw py::type_error(fmt::format("a span takes a slice of bytes, [a:b], not {}", type_name(key)));
  const auto* slice = reinterpret_cast<PySliceObject*>(key.ptr());
  if (slice->step != Py_None && unsigned_of(slice->step, "a slice's step") != 1) {
    throw py::value_error("a slice can't have a step; use blocks()");
  }
  return {slice->start == Py_None ? 0 : unsigned_of(slice->start, "a slice's start"),
          slice->stop == Py_None ? nbytes : unsigned_of(slice->stop, "a slice's end")};
}

void Integers::convert(const py::handle& values, const char* what) {
  if (const std::size_t count = py::len_hint(values); count > limits::kSegments) {
    throw py::value_error(fmt::format("there are {} {}, and a span may have at most {} segments; split the transfer",
                                      group_digits(count), what, group_digits(limits::kSegments)));
  }
  if (PyList_Check(values.ptr()) || PyTuple_Check(values.ptr())) {
    const std::string each = std::string("each of the ") + what;
    for (const py::handle value : values) {
      int overflow = 0;
      listed_.push_back(PyLong_AsLongLongAndOverflow(index_of(value, each.c_str()).ptr(), &overflow));
      if (overflow != 0)
        throw py::value_error(fmt::format("item {} of the {} is out of range", listed_.size() - 1, what));
    }
    view_ = listed_;
    return;
  }
  array_ = runtime().as_int64(values, what);
  if (!view_in_place(array_)) throw py::type_error(fmt::format("the {} must be a list or array of integers", what));
}

bool Integers::view_in_place(const py::handle& values) {
  // Only the exact class will do, because a subclass may have a mask.
  if (!py::type::handle_of(values).is(runtime().ndarray)) return false;
  // Read numpy's own structure, because the buffer protocol would cost more than a small transfer does.
  const auto* array = py::detail::array_proxy(values.ptr());
  const auto* dtype = py::detail::array_descriptor_proxy(array->descr);
  using Numpy = py::detail::npy_api;
  static_assert(sizeof(long) == sizeof(std::int64_t));
  const bool is_int64 = dtype->type_num == Numpy::NPY_LONG_ || dtype->type_num == Numpy::NPY_LONGLONG_;
  if (!is_int64 || dtype->byteorder == '>' || array->nd != 1 || (array->flags & py::array::c_style) == 0) {
    return false;
  }
  view_ = {reinterpret_cast<const std::int64_t*>(array->data), static_cast<std::size_t>(array->dimensions[0])};
  return true;
}

}  // namespace crossdock::python
