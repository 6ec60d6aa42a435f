// The entry point of the extension module crossdock._native.

#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "crossdock/version.h"

PYBIND11_MODULE(_native, module) {
  using namespace crossdock::python;
  module.attr("WIRE_VERSION") = crossdock::kWireVersion;
  take_over_logging();
  define_errors(module);
  define_peers(module);
  define_spans(module);
  define_transfers(module);
  define_endpoint(module);
  define_device_channel(module);
  define_distributed(module);
  define_reports(module);
  define_experts(module);
  define_expert_kernels(module);
}
