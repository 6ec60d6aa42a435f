#pragma once

// Converts numbers, ids and text between Python and C++. `what` is the name by which an error calls the argument.

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace crossdock::python {

namespace py = pybind11;

/// The `transports` argument, which is a list, or one string in the form of CROSSDOCK_TRANSPORTS.
using TextOrList = std::optional<std::variant<std::string, std::vector<std::string>>>;

inline std::optional<std::vector<std::string>> list_of(TextOrList given) {
  if (!given) return {};
  if (auto* text = std::get_if<std::string>(&*given)) return std::vector{std::move(*text)};
  return std::get<std::vector<std::string>>(std::move(*given));
}

/// Decodes UTF-8. Invalid bytes become escapes.
py::str text_of(std::string_view bytes);
std::string type_name(const py::handle& value);
py::bytes bytes_of(const py::handle& value, const char* what);
/// Returns a notification's payload. A payload that is too long is refused before it is copied.
std::string notification_of(const py::handle& value, const char* what);
/// Accepts any object with `__index__`, except a bool.
std::uint64_t unsigned_of(const py::handle& value, const char* what);
/// Returns the bounds of `[a:b]`, without clipping them to `nbytes`.
std::pair<std::uint64_t, std::uint64_t> bounds_of(const py::handle& key, std::uint64_t nbytes);

/// A list or array of integers, as 64-bit values. A contiguous int64 array is viewed in place. Any other is converted,
/// unless it has more items than a span can take.
class Integers {
 public:
  Integers(const py::handle& values, const char* what) {
    if (!view_in_place(values)) convert(values, what);
  }
  Integers(const Integers&) = delete;
  Integers& operator=(const Integers&) = delete;

  std::span<const std::int64_t> view() const { return view_; }

 private:
  bool view_in_place(const py::handle& values);
  void convert(const py::handle& values, const char* what);

  py::object array_;
  std::vector<std::int64_t> listed_;
  std::span<const std::int64_t> view_;
};

}  // namespace crossdock::python
