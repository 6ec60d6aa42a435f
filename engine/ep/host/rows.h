#pragma once

// The CPU's arithmetic on rows. It gives the same bits as the GPU's, in cuda/rows.h.

#include <span>

#include "engine/ep/protocol/jobs.h"

namespace crossdock::ep {

/// Stores the weighted sum of the operands. Each product and each sum is rounded to fp32, and the total to the element.
void sum_row(Element element, int width, std::span<const Operand> operands, char* target);

/// Converts a row to FP8 E4M3, with one scale for each kScaleChannels channels.
void quantize_row(Element element, Fp8Mode fp8, int width, const char* source, const Row& target);

}  // namespace crossdock::ep
