#pragma once

// A description is the text in a ticket that gives the dtypes, shapes and strides of the tensors that a span covers.
//
// A description has a line for each tensor, in order: "bfloat16|2|4,8|2,8\n". The fields are the dtype, the size of an
// item, the shape, and the strides in bytes, which are left out if the tensor is row-major. Plain bytes among tensors
// have the line of a flat uint8 tensor. A span with no tensor in it has the empty description.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/span.h"

namespace crossdock::python {

struct TensorType {
  /// Returns the tensor's size if it is dense, which means that some order of its axes is row-major.
  std::optional<std::uint64_t> dense_bytes() const;
  bool row_major() const;
  void make_row_major();
  bool holds_bytes() const { return dtype == "uint8"; }
  /// Returns text for an error message, such as "bfloat16 [4, 8]".
  std::string text() const;

  std::string dtype;
  std::uint64_t item_bytes = 1;
  std::vector<Axis> axes;  ///< Strides are in bytes.
};

/// The tensor must be dense, and not empty.
std::string description_of(const TensorType& type);

/// Builds the description of spans that follow one another.
class JoinedDescription {
 public:
  void add(std::string_view description, std::uint64_t nbytes) {
    if (description.empty()) {
      plain_bytes_ += nbytes;
    } else {
      add_plain_bytes();
      text_ += description;
    }
  }
  std::string take();

 private:
  void add_plain_bytes();

  std::string text_;
  std::uint64_t plain_bytes_ = 0;
};

/// Returns whether each description has one tensor, the dtypes are equal, and one tensor is flat. Parses neither.
bool differ_only_in_flatness(std::string_view first, std::string_view second);

/// One line of a description, and the bytes of the span that it covers.
struct DescribedTensor {
  TensorType type;
  std::uint64_t start = 0;
  std::uint64_t stop = 0;
};

/// Returns nothing unless the text describes dense tensors that have `nbytes` in all. The text may come from a peer.
std::optional<std::vector<DescribedTensor>> parse_description(std::string_view description, std::uint64_t nbytes);

}  // namespace crossdock::python
