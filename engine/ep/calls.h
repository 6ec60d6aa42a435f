#pragma once

// From a caller's arguments to a kernel's. These throw std::invalid_argument for what the group has no room for.

#include "engine/ep/experts.h"
#include "engine/ep/geometry.h"

namespace crossdock::ep {

Shape shape_for(const Geometry& geometry, const ExpertGroup::Routing& routing);
Call dispatch_call(const Geometry& geometry, const ExpertGroup::Tokens& tokens, bool fused, bool on_host);
Call combine_call(const Geometry& geometry, const ExpertGroup::Results& results, bool fused);

}  // namespace crossdock::ep
