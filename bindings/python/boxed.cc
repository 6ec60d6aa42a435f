#include "bindings/python/boxed.h"

#include <algorithm>

#include "engine/os/text.h"

namespace crossdock::python {

void match_arguments(const char* method, std::span<const char* const> names, std::size_t required,
                     std::size_t positional, std::span<PyObject* const> given, PyObject* keywords,
                     std::span<py::handle> matched) {
  if (given.size() > positional) {
    throw py::type_error(
        fmt::format("{}() takes at most {} positional arguments, not {}", method, positional, given.size()));
  }
  std::ranges::copy(given, matched.begin());
  // The values of the keywords follow the positional arguments.
  PyObject* const* value = given.data() + given.size();
  for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index) {
    PyObject* keyword = PyTuple_GET_ITEM(keywords, index);
    const auto name = std::ranges::find_if(
        names, [&](const char* known) { return PyUnicode_CompareWithASCIIString(keyword, known) == 0; });
    if (name == names.end())
      throw py::type_error(fmt::format("{}() has no argument {}", method, std::string(py::repr(keyword))));
    py::handle& slot = matched[static_cast<std::size_t>(name - names.begin())];
    if (slot) throw py::type_error(fmt::format("{}() was given '{}' twice", method, *name));
    slot = *value++;
  }
  for (std::size_t index = given.size(); index < matched.size(); ++index) {
    if (!matched[index] && index < required)
      throw py::type_error(fmt::format("{}() needs the argument '{}'", method, names[index]));
    if (!matched[index]) matched[index] = Py_None;
  }
}

}  // namespace crossdock::python
