#pragma once

// Holds keep a tensor's memory in place. A reference is not enough, because torch and numpy free the memory when a
// tensor is resized. A hold makes them refuse to resize it. Holds are made, used and destroyed with the GIL.

#include <pybind11/pybind11.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>

#include "bindings/python/runtime.h"

namespace crossdock::python {

namespace py = pybind11;

/// Stops a torch tensor's storage from being resized or moved to shared memory. The storage's pointer and deleter are
/// left alone, so torch's allocators see no change. The hold refers to the storage strongly, and to the tensor weakly.
class TorchHold {
 public:
  TorchHold(const py::handle& tensor, const TorchTensorInfo& info);
  ~TorchHold();
  TorchHold(const TorchHold&) = delete;
  TorchHold& operator=(const TorchHold&) = delete;

  /// Returns whether the tensor is alive and now starts at another byte. Runs no Python code.
  bool moved() const;
  /// Returns whether the tensor is alive and now has another dtype, or its items in another order.
  bool reinterpreted() const;

 private:
  /// Where a tensor starts.
  struct Start {
    static Start of(PyObject* tensor);
    bool operator==(const Start&) const = default;

    char* storage;  ///< The StorageImpl.
    std::int64_t offset;
  };

  /// A header is the part of a TensorImpl around the storage offset. It has the sizes and strides of up to five axes,
  /// the number of items and the dtype. Comparing headers is much quicker than asking torch.
  static constexpr std::size_t kInlineAxes = 5, kBytesBeforeOffset = 88, kDtypeBytes = 2;
  using Header = std::array<char, kBytesBeforeOffset + 2 * sizeof(std::int64_t) + kDtypeBytes>;
  static Header header_of(PyObject* tensor);

  TorchTensorInfo info_;
  py::weakref tensor_;
  Start start_;
  Header header_;
};

/// Exports an object's buffer. If the object is a view, the owner of its memory can't be resized or closed either.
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
