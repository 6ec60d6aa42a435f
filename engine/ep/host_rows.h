#pragma once

// Arithmetic on rows, which gives the same bits as the GPU's.

#include <span>

#include "engine/ep/jobs.h"

namespace crossdock::ep {

/// Each product and each sum is rounded to fp32, and the total to the element.
void sum_rows(Element element, int width, std::span<const Term> terms, char* target);

/// To FP8 E4M3, with a scale for each 128 channels.
void quantize_row(Element element, Scaling scaling, int width, const char* source, const Row& target);

}  // namespace crossdock::ep
