#pragma once

#include "engine/transport/backend.h"
#include "engine/transport/copy_scope.h"

namespace crossdock {

/// A backend whose holder maps the owner's memory and copies it, as shm and cuda_ipc do.
///
/// It implements `export_memory` and `import_memory`. The latter returns a Link of the backend's own, which copies
/// inside a CopyScope and reports with `report_completed` and `report_failed`.
class MappedBackend : public Backend, public MemorySharing {
 public:
  using Backend::Backend;

  MemorySharing* sharing() final { return this; }
};

}  // namespace crossdock
