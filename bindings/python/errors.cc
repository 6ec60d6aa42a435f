// Defines the package's exception classes, and translates C++ exceptions into them.

#include <map>

#include "bindings/python/convert.h"
#include "bindings/python/objects.h"

namespace crossdock::python {
namespace {

// The map is never destroyed, because the interpreter is gone when static destructors run.
std::map<Fault, py::handle>& classes() {
  static auto* const all = new std::map<Fault, py::handle>;
  return *all;
}

py::handle define(py::module_& module, Fault fault, const char* name, const py::object& bases, const char* doc) {
  PyObject* type = PyErr_NewExceptionWithDoc((std::string("crossdock.") + name).c_str(), doc, bases.ptr(), nullptr);
  if (!type) throw py::error_already_set();
  module.attr(name) = py::handle(type);
  return classes()[fault] = type;
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    PyErr_SetObject(class_of(error.fault()).ptr(), text_of(error.what()).ptr());
  } catch (const std::invalid_argument& error) {
    PyErr_SetObject(PyExc_ValueError, text_of(error.what()).ptr());
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::runtime_error& error) {  // The GPU module throws these.
    PyErr_SetObject(class_of(Fault::failed).ptr(), text_of(error.what()).ptr());
  }
}

}  // namespace

py::handle class_of(Fault fault) { return classes().at(fault); }

void raise_current() {
  try {
    translate(std::current_exception());
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

py::object exception_of(const Error& error) { return class_of(error.fault())(text_of(error.what())); }

void close_on_exit(const py::args& raised, const std::function<void()>& close) {
  try {
    close();
  } catch (const Error& error) {
    if (raised.size() < 2 || raised[1].is_none()) throw;
    const py::object exception = raised[1];
    // Python 3.10 lacks `add_note`, so set the attribute directly.
    py::list notes(py::getattr(exception, "__notes__", py::list()));
    notes.append(text_of(std::string("Closing then failed too: ") + error.what()));
    if (PyObject_SetAttrString(exception.ptr(), "__notes__", notes.ptr()) != 0) PyErr_Clear();
  }
}

void define_errors(py::module_& module) {
  const py::handle root = define(module, Fault::failed, "Error", py::make_tuple(py::handle(PyExc_Exception)),
                                 "A failure at run time. Bad arguments raise ValueError or TypeError instead.");
  const py::tuple base = py::make_tuple(root);
  define(module, Fault::peer_lost, "PeerLost", base, "The peer has died, or closed its endpoint.");
  define(module, Fault::timeout, "Timeout", py::make_tuple(root, py::handle(PyExc_TimeoutError)),
         "The peer made no progress for too long, or a wait ran out.");
  define(module, Fault::cancelled, "Cancelled", base, "The transfer was cancelled, or something it used was closed.");
  define(module, Fault::access_denied, "AccessDenied", base,
         "The ticket is revoked, is from before a restart, or doesn't allow this.");
  define(module, Fault::no_route, "NoRoute", base, "No allowed transport reaches the peer's memory.");
  define(module, Fault::limit_exceeded, "LimitExceeded", base, "One of the limits in info() was reached.");
  py::register_local_exception_translator(translate);
}

}  // namespace crossdock::python
