#pragma once

// The work that runs before or after a call, and needs no group.
//
// Each function works on the host if `device` is negative, and otherwise with one kernel on `stream`. Both give the
// same bits. The caller has checked all sizes.

#include "crossdock/api.h"
#include "engine/ep/protocol/nvfp4.h"
#include "engine/ep/protocol/result_wait.h"
#include "engine/ep/protocol/slot_mapping.h"

namespace crossdock::ep {

CROSSDOCK_API void map_to_slots(const SlotMapping& mapping, int device, void* stream);
CROSSDOCK_API void quantize_nvfp4(const Nvfp4Quantization& quantization, int device, void* stream);
CROSSDOCK_API void unpack_nvfp4(const Nvfp4Unpacking& unpacking, int device, void* stream);
/// On the host the wait checks the thread's InterruptScope, and leaves the results alone if the time runs out.
CROSSDOCK_API void await_results(const ResultWait& wait, int device, void* stream);

}  // namespace crossdock::ep
