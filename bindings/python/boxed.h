#pragma once

// Python classes that hold a C++ value in place ("boxed"), and fast methods for the path of every transfer.
//
// pybind11's instances and its dispatcher take about a microsecond a call, which is more than the engine takes to move
// a word. These take a tenth of that. The other methods of each class are still defined through pybind11.

#include <pybind11/pybind11.h>

#include <array>
#include <new>
#include <span>
#include <type_traits>

#include "bindings/python/interpreter.h"

namespace crossdock::python {

namespace py = pybind11;

/// Marks a type whose values can be boxed. The value of a Python subclass must add no members to its base's.
struct Boxable {};

template <class Value>
struct Box {
  PyObject head;
  Value value;

  static inline PyTypeObject* type = nullptr;
};

/// Returns the value of an object that is known to be of this class, such as a fast method's `self`.
template <class Value>
const Value& value_in(py::handle object) {
  return reinterpret_cast<Box<Value>*>(object.ptr())->value;
}

/// Returns the object that holds a boxed value.
template <class Value>
py::object box_of(const Value& value) {
  static_assert(alignof(Value) <= alignof(PyObject), "the value must follow the head with no padding");
  return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(const_cast<Value*>(&value)) - 1);
}

/// Returns the object's value, or null if the object is of another class.
template <class Value>
const Value* unbox(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), Box<Value>::type) ? &value_in<Value>(object) : nullptr;
}

/// Returns a new object. `make` builds the value in place.
template <class Make, class Value = std::invoke_result_t<Make>>
py::object box(const Make& make) {
  auto* object = static_cast<Box<Value>*>(PyObject_Malloc(sizeof(Box<Value>)));
  if (!object) throw std::bad_alloc();
  try {
    new (&object->value) Value(make());
  } catch (...) {
    PyObject_Free(object);
    throw;
  }
  return py::reinterpret_steal<py::object>(PyObject_Init(&object->head, Box<Value>::type));
}

/// Defines a boxed class, much as `py::class_` defines an ordinary one.
template <class Value>
class BoxedClass {
 public:
  using type = Value;

  /// `name` must be a literal, such as "crossdock.Span". Python can make instances only if `def_new` is called.
  BoxedClass(py::module_& module, const char* name, const char* doc, py::handle base = {},
             std::vector<PyType_Slot> slots = {}) {
    slots.insert(
        slots.end(),
        {{Py_tp_doc, const_cast<char*>(doc)}, {Py_tp_dealloc, reinterpret_cast<void*>(destroy)}, {0, nullptr}});
    const unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION;
    PyType_Spec spec{name, sizeof(Box<Value>), 0, flags, slots.data()};
    // The parent allows subclasses only during this call, because a subclass written in Python would have another
    // layout.
    auto* parent = reinterpret_cast<PyTypeObject*>(base.ptr());
    if (parent) parent->tp_flags |= Py_TPFLAGS_BASETYPE;
    type_ = PyType_FromSpecWithBases(&spec, base.ptr());
    if (parent) parent->tp_flags &= ~Py_TPFLAGS_BASETYPE;
    if (!type_) throw py::error_already_set();
    Box<Value>::type = reinterpret_cast<PyTypeObject*>(type_.ptr());
    module.attr(type_.attr("__name__")) = type_;
    def("__reduce__",
        [name](const Value&) { throw py::type_error(std::string(name) + " can't be pickled; send a ticket"); });
  }

  py::handle handle() const { return type_; }

  template <class Function, class... Extra>
  BoxedClass& def(const char* name, Function function, const Extra&... extra) {
    type_.attr(name) = py::cpp_function(std::move(function), py::name(name), py::is_method(type_), extra...);
    return *this;
  }

  template <class Function, class... Extra>
  BoxedClass& def_new(Function make, const Extra&... extra) {
    static const py::handle maker =
        py::cpp_function(std::move(make), py::name(Box<Value>::type->tp_name), extra...).release();
    Box<Value>::type->tp_new = [](PyTypeObject*, PyObject* given, PyObject* keywords) {
      return PyObject_Call(maker.ptr(), given, keywords);
    };
    return *this;
  }

  template <class Function>
  BoxedClass& def_property_readonly(const char* name, Function getter) {
    type_.attr(name) = py::handle(reinterpret_cast<PyObject*>(&PyProperty_Type))(py::cpp_function(std::move(getter)));
    return *this;
  }

 private:
  static void destroy(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    reinterpret_cast<Box<Value>*>(object)->value.~Value();
    PyObject_Free(object);
    Py_DECREF(type);
    run_deferred();  // The value may have held the last reference to a tensor.
  }

  py::handle type_;
};

/// The signature of a fast method.
template <std::size_t Count>
struct Parameters {
  const char* method;
  std::array<const char*, Count> names;
  std::size_t required;    ///< The parameters after this many default to None.
  std::size_t positional;  ///< The parameters after this many are keyword-only.
  const char* doc;         ///< Starts with the signature, in the form that `inspect.signature` reads.
};

template <std::size_t Count>
using Arguments = std::array<py::handle, Count>;

/// Puts the arguments of a vectorcall into `matched`, in the order of `names`. Throws TypeError as Python would.
void match_arguments(const char* method, std::span<const char* const> names, std::size_t required,
                     std::size_t positional, std::span<PyObject* const> given, PyObject* keywords,
                     std::span<py::handle> matched);

/// Sets Python's error from the C++ exception that is being handled.
void raise_current();

/// Adds a method that Python calls directly, without pybind11's dispatcher. Python checks the class of `self`.
template <const auto& kParameters, auto kFunction>
void define_fast_method(py::handle type) {
  // `catch (...)` would also stop the unwinding with which Python ends a thread.
  const auto call = [](PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) -> PyObject* {
    try {
      Arguments<kParameters.names.size()> arguments;
      const auto size = static_cast<std::size_t>(count);
      if (!keywords && size >= kParameters.required && size <= kParameters.positional) [[likely]] {
        for (std::size_t index = 0; index < arguments.size(); ++index) {
          arguments[index] = index < kParameters.positional && index < size ? given[index] : Py_None;
        }
      } else {
        match_arguments(kParameters.method, kParameters.names, kParameters.required, kParameters.positional,
                        {given, size}, keywords, arguments);
      }
      return kFunction(self, arguments).release().ptr();
    } catch (const std::exception&) {
      raise_current();
      return nullptr;
    }
  };
  static PyMethodDef definition{kParameters.method, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+call)),
                                METH_FASTCALL | METH_KEYWORDS, kParameters.doc};
  type.attr(kParameters.method) =
      py::reinterpret_steal<py::object>(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition));
}

}  // namespace crossdock::python

/// Lets functions defined through pybind11 take and return boxed values.
template <class Value>
struct pybind11::detail::type_caster<Value, std::enable_if_t<std::is_base_of_v<crossdock::python::Boxable, Value>>> {
  static constexpr auto name = const_name("object");
  template <class>
  using cast_op_type = const Value&;

  bool load(handle object, bool /*convert*/) { return (value = crossdock::python::unbox<Value>(object)) != nullptr; }
  explicit operator const Value&() const { return *value; }
  static handle cast(Value made, return_value_policy /*policy*/, handle /*parent*/) {
    return crossdock::python::box([&] { return std::move(made); }).release();
  }

  const Value* value = nullptr;
};
