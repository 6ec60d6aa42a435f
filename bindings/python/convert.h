#pragma once

// Numbers, ids and text from Python, with errors that name the argument.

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

/// The `transports` argument: a list, or one string as CROSSDOCK_TRANSPORTS takes it.
using Transports = std::optional<std::variant<std::string, std::vector<std::string>>>;

inline std::optional<std::vector<std::string>> list_of(Transports transports) {
  if (!transports) return {};
  if (auto* text = std::get_if<std::string>(&*transports)) return std::vector{std::move(*text)};
  return std::get<std::vector<std::string>>(std::move(*transports));
}

/// Bytes that aren't UTF-8 become escapes.
py::str text_of(std::string_view bytes);
std::string type_name(const py::handle& value);
py::bytes bytes_of(const py::handle& value, const char* what);
/// Refuses one that is too long before copying it.
std::string notification_of(const py::handle& value, const char* what);
std::uint64_t unsigned_of(const py::handle& value, const char* what);
/// The bounds of `[a:b]`. They are not clipped.
std::pair<std::uint64_t, std::uint64_t> bounds_of(const py::handle& key, std::uint64_t nbytes);

/// A list or array of integers, as 64-bit words. It is viewed in place if it has that form already, and more than
/// a span can take are refused before they are converted.
class Integers {
 public:
  Integers(const py::handle& values, const char* what);
  Integers(const Integers&) = delete;
  Integers& operator=(const Integers&) = delete;

  std::span<const std::int64_t> view() const { return view_; }

 private:
  bool view_in_place(const py::handle& values);

  py::object array_;
  std::vector<std::int64_t> listed_;
  std::span<const std::int64_t> view_;
};

}  // namespace crossdock::python
