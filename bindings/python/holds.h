#pragma once

// A reference keeps a tensor alive, but not its memory: torch and numpy free that when the tensor is resized. These
// make them refuse to. They are made, used and destroyed with the GIL.

#include <pybind11/pybind11.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "bindings/python/helpers.h"

namespace crossdock::python {

namespace py = pybind11;

/// While any lives, the tensor's storage can't be resized or moved to shared memory. The storage's pointer and deleter
/// are left alone, so torch's allocators see no change. It holds the storage, and the tensor only weakly.
class TorchHold {
 public:
  TorchHold(const py::handle& tensor, const TorchFacts& facts);
  ~TorchHold();
  TorchHold(const TorchHold&) = delete;
  TorchHold& operator=(const TorchHold&) = delete;

  /// Whether the tensor lives, and starts at another byte than it did. It runs no Python code.
  bool moved() const;
  /// Whether the tensor lives, and has another dtype than it had, or its items in another order.
  bool reinterpreted() const;

 private:
  /// Where a tensor starts.
  struct Start {
    static Start of(PyObject* tensor);
    bool operator==(const Start&) const = default;

    char* storage;  ///< The StorageImpl.
    std::int64_t offset;
  };

  /// The bytes of a TensorImpl round its offset: the sizes and strides of up to five axes, the count of items and the
  /// dtype. While they are unchanged, torch need not be asked.
  static constexpr std::size_t kInlineAxes = 5, kBytesBeforeOffset = 88, kDtypeBytes = 2;
  using Header = std::array<char, kBytesBeforeOffset + 2 * sizeof(std::int64_t) + kDtypeBytes>;
  static Header header_of(PyObject* tensor);

  TorchFacts facts_;
  py::weakref tensor_;
  Start start_;
  Header header_;
};

/// An exported buffer. While it lives, whatever the buffer is a view of can't be resized or closed either.
class BufferHold {
 public:
  BufferHold(const py::handle& object, int flags);

  const Py_buffer& view() const { return exported_.view; }

 private:
  struct Export {
    Export(const py::handle& object, int flags);
    ~Export() { PyBuffer_Release(&view); }
    Export(const Export&) = delete;
    Export& operator=(const Export&) = delete;

    Py_buffer view;
  };

  void hold_owner(const py::handle& object);

  Export exported_;
  // Which of these is set depends on the kind of object that owns the memory.
  py::weakref array_;
  std::unique_ptr<Export> buffer_;
  std::unique_ptr<TorchHold> tensor_;
};

}  // namespace crossdock::python
