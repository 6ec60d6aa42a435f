#include "bindings/python/exchange_output.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "engine/collectives/kernels.h"

namespace crossdock::python {

void ExchangeOutput::make(collectives::Blocks received, const char* source, std::span<char* const> outputs, Place place,
                          void* stream) const {
  collectives::Blocks& blocks = received;
  if (own) {
    std::copy_backward(blocks.data + own->position, blocks.data + blocks.count, blocks.data + blocks.count + 1);
    blocks.data[own->position] = source + own->offset;
    ++blocks.count;
  }
  if (outputs.size() != 1 && outputs.size() != blocks.count) {
    throw std::invalid_argument("an exchange needs one output, or one for each block");
  }
  collectives::Targets targets;
  for (unsigned block = 0; block < blocks.count; ++block) {
    targets.data[block] = outputs.size() == 1 ? outputs[0] + block * blocks.nbytes : outputs[block];
  }
  if (!place.on_gpu()) {
    for (unsigned block = 0; block < blocks.count; ++block) {
      std::memcpy(targets.data[block], blocks.data[block], blocks.nbytes);
    }
    return;
  }
  const collectives::Stream on{.handle = stream, .device = place.device, .is_awaited = true};
  reduction ? collectives::reduce(blocks, *reduction, outputs[0], on) : collectives::copy(blocks, targets, on);
}

}  // namespace crossdock::python
