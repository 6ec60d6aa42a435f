#include "bindings/python/descriptions.h"

#include <algorithm>
#include <charconv>
#include <ranges>

#include "engine/os/text.h"

namespace crossdock::python {
namespace {

constexpr std::size_t kDtypeBytes = 512;
constexpr std::size_t kMaxAxes = 64;

// Peers compare digests, so std::hash won't do: it may differ between builds.
std::string digest_of(std::string_view text) {
  constexpr std::uint64_t kPrime = (std::uint64_t{1} << 55) - 55;
  std::uint64_t remainder = 0;
  for (const char letter : text) remainder = (remainder << 8 | static_cast<unsigned char>(letter)) % kPrime;
  return std::to_string(remainder);
}

void append_list(std::string& text, const std::vector<Axis>& axes, std::uint64_t Axis::* field) {
  for (const Axis& axis : axes) {
    if (&axis != axes.data()) text += ',';
    text += std::to_string(axis.*field);
  }
}

// Returns the text before the separator, and removes both from `text`.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

// Returns zero for text that is not a number. The caller refuses a size of zero.
std::uint64_t number_of(std::string_view digits) {
  std::uint64_t number = 0;
  const char* first = std::to_address(digits.begin());
  const char* last = std::to_address(digits.end());
  return std::from_chars(first, last, number).ptr == last ? number : 0;
}

std::optional<TensorType> parse_line(std::string_view line) {
  TensorType type{std::string(take_until(line, '|')), number_of(take_until(line, '|'))};
  for (std::string_view shape = take_until(line, '|'); !shape.empty();) {
    if (type.axes.size() == kMaxAxes) return {};
    type.axes.push_back({number_of(take_until(shape, ','))});
  }
  if (line.empty()) {
    type.make_row_major();
  } else {
    for (Axis& axis : type.axes) axis.stride = number_of(take_until(line, ','));
  }
  if (!line.empty() || type.dtype.size() > 2 * kDtypeBytes || (type.holds_bytes() && type.item_bytes != 1)) return {};
  return type;
}

}  // namespace

bool TensorType::row_major() const {
  std::uint64_t expected = item_bytes;
  for (const Axis& axis : axes | std::views::reverse) {
    if (axis.count > 1 && axis.stride != expected) return false;
    expected *= axis.count;
  }
  return true;
}

void TensorType::make_row_major() {
  std::uint64_t stride = item_bytes;
  for (Axis& axis : axes | std::views::reverse) axis.stride = std::exchange(stride, stride * axis.count);
}

std::optional<std::uint64_t> TensorType::dense_bytes() const {
  if (item_bytes == 0 || std::ranges::count(axes, 0U, &Axis::count) > 0) return 0;
  std::uint64_t nbytes = item_bytes;
  for (const Axis& axis : axes) {
    if (__builtin_mul_overflow(nbytes, axis.count, &nbytes)) return {};
  }
  if (row_major()) return nbytes;
  TensorType sorted = *this;
  std::ranges::sort(sorted.axes, std::greater(), &Axis::stride);
  return sorted.row_major() ? std::optional(nbytes) : std::nullopt;
}

std::string TensorType::text() const {
  std::vector<std::string> shape;
  shape.reserve(axes.size());
  for (const Axis& axis : axes) shape.push_back(std::to_string(axis.count));
  return fmt::format("{} [{}{}", printable(dtype), fmt::join(shape, ", "), row_major() ? "]" : "] (permuted)");
}

std::string description_of(const TensorType& type) {
  if (type.holds_bytes() && type.axes.size() <= 1) return {};
  // The name of a structured numpy dtype can have any length and any characters.
  std::string text = type.dtype.substr(0, kDtypeBytes);
  if (type.dtype.size() > kDtypeBytes) text += "..." + digest_of(type.dtype);
  std::ranges::replace_if(text, [](char letter) { return letter == '|' || letter == '\n'; }, ' ');
  text += '|';
  text += std::to_string(type.item_bytes);
  text += '|';
  append_list(text, type.axes, &Axis::count);
  text += '|';
  if (!type.row_major()) append_list(text, type.axes, &Axis::stride);
  text += '\n';
  return text;
}

void JoinedDescription::add_plain_bytes() {
  if (plain_bytes_ > 0) text_ += "uint8|1|" + std::to_string(std::exchange(plain_bytes_, 0)) + "|\n";
}

std::string JoinedDescription::take() {
  if (!text_.empty()) add_plain_bytes();
  return std::move(text_);
}

bool differ_only_in_flatness(std::string_view first, std::string_view second) {
  if (first.find('\n') + 1 != first.size() || second.find('\n') + 1 != second.size()) return false;
  if (take_until(first, '|') != take_until(second, '|')) return false;
  return first.find(',') == std::string_view::npos || second.find(',') == std::string_view::npos;
}

std::optional<std::vector<DescribedTensor>> parse_description(std::string_view description, std::uint64_t nbytes) {
  std::vector<DescribedTensor> tensors;
  std::uint64_t start = 0;
  while (!description.empty()) {
    std::optional<TensorType> type = parse_line(take_until(description, '\n'));
    if (!type) return {};
    const std::uint64_t length = type->dense_bytes().value_or(0);
    if (length == 0 || length > nbytes - start) return {};
    tensors.push_back({std::move(*type), start, start + length});
    start += length;
  }
  if (start != nbytes) return {};
  return tensors;
}

}  // namespace crossdock::python
