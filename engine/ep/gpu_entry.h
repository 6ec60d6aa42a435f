#pragma once

// Looks up the entry points of cuda/launch.h. The library can't link to them, since the CUDA module is optional.

#include "engine/device/gpu.h"
#include "engine/ep/cuda/launch.h"
#include "engine/os/module.h"

/// A pointer to the CUDA module's function of that name, with the type that cuda/launch.h declares.
#define CROSSDOCK_GPU_ENTRY(name) reinterpret_cast<decltype(&(name))>(os::module_entry(kGpuModule, #name))
