// The functions of engine/ep/standalone.h. Each takes its struct's fields in order, and then the device and the stream.
// Tensors arrive as bare addresses, which crossdock.ep has already checked.

#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "engine/ep/standalone.h"
#include "engine/os/system.h"

namespace crossdock::python {

void define_expert_kernels(py::module_& module) {
  using Pointer = std::uint64_t;
  using Size = std::int64_t;
  using Word = std::uint32_t;
  using os::pointer;

  module.def("map_to_slots", [](Pointer experts, Size entries, Size top_k, Pointer table, int num_experts, int rank,
                                Pointer slots, int device, Pointer stream) {
    const ep::SlotMapping mapping{
        pointer<std::int64_t>(experts), entries, top_k, pointer<int>(table), num_experts, rank,
        pointer<std::int64_t>(slots)};
    interruptibly([&] { ep::map_to_slots(mapping, device, pointer(stream)); });
  });
  module.def("quantize_nvfp4", [](Pointer input, bool is_float, Size tokens, Size hidden, Pointer global_scale,
                                  Pointer packed, Size packed_bytes, int device, Pointer stream) {
    const ep::Nvfp4Quantization quantization{
        pointer<char>(input),  is_float,    tokens, hidden, pointer<float>(global_scale),
        pointer<char>(packed), packed_bytes};
    interruptibly([&] { ep::quantize_nvfp4(quantization, device, pointer(stream)); });
  });
  module.def("unpack_nvfp4", [](Pointer packed, Size packed_words, Pointer counts, Size experts, Size slab_rows,
                                Size hidden, bool swizzled, Pointer values, Pointer scales, Pointer token_scales,
                                int device, Pointer stream) {
    const ep::Nvfp4Unpacking unpacking{
        pointer<Word>(packed), packed_words,          pointer<int>(counts),       experts, slab_rows, hidden, swizzled,
        pointer<Word>(values), pointer<Word>(scales), pointer<Word>(token_scales)};
    interruptibly([&] { ep::unpack_nvfp4(unpacking, device, pointer(stream)); });
  });
  module.def("await_results", [](Pointer signals, Word threshold, Pointer counts, Size experts, Size slab_rows,
                                 Size block_rows, ep::u64 timeout_ns, Pointer timed_out, Pointer results,
                                 Size slab_stride, Size row_stride, Size row_bytes, int device, Pointer stream) {
    const ep::ResultWait wait{pointer<Word>(signals),
                              threshold,
                              pointer<int>(counts),
                              experts,
                              slab_rows,
                              block_rows,
                              timeout_ns,
                              pointer<int>(timed_out),
                              pointer<char>(results),
                              slab_stride,
                              row_stride,
                              row_bytes};
    interruptibly([&] { ep::await_results(wait, device, pointer(stream)); });
  });
}

}  // namespace crossdock::python
