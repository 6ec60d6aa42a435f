#pragma once

// The entry points of the kernels that need no group. What launch.h says holds for these too.

#include "crossdock/api.h"
#include "engine/ep/protocol/nvfp4.h"
#include "engine/ep/protocol/result_wait.h"
#include "engine/ep/protocol/slot_mapping.h"

namespace crossdock::ep {
extern "C" {

CROSSDOCK_API void crossdock_launch_slot_mapping(const SlotMapping& mapping, void* stream);
CROSSDOCK_API void crossdock_launch_nvfp4_quantization(const Nvfp4Quantization& quantization, void* stream);
CROSSDOCK_API void crossdock_launch_nvfp4_unpacking(const Nvfp4Unpacking& unpacking, void* stream);
CROSSDOCK_API void crossdock_launch_result_wait(const ResultWait& wait, void* stream);

}  // extern "C"
}  // namespace crossdock::ep
