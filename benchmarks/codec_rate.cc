// Times the codec on one core, and on a GPU if there is one: codec_rate FILE...
// Each file's bytes are repeated until they outgrow the caches. Rates count the bytes before compression.

#include <algorithm>
#include <cstring>
#include <fstream>
#include <functional>
#include <vector>

#include "engine/compression/frame.h"
#include "engine/device/gpu.h"
#include "engine/os/mapping.h"
#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/wire/data_frames.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kTotalBytes = 256 << 20;
constexpr std::uint64_t kSlices = kTotalBytes / kMaxSliceBytes;

Layout run_at(const void* data, std::uint64_t nbytes) { return {os::address_of(data), nbytes, 0}; }

void require(bool holds, const char* failure) {
  if (!holds) throw std::runtime_error(failure);
}

/// Returns the median rate of `count` calls, in GB/s. Each call gets its number.
double median_rate(std::uint64_t nbytes, std::uint64_t count, const std::function<void(std::uint64_t)>& call) {
  std::vector<Duration> times;
  for (std::uint64_t number = 0; number < count; ++number) {
    const Instant start = Clock::now();
    call(number);
    times.push_back(Clock::now() - start);
  }
  std::ranges::sort(times);
  return static_cast<double>(nbytes) / static_cast<double>(times[count / 2].count());
}

void on_cpu(const os::Mapping& values, const os::Mapping& frames, const os::Mapping& back) {
  std::vector<std::string_view> made;
  std::uint64_t total = 0;
  const double packing = median_rate(kMaxSliceBytes, kSlices, [&](std::uint64_t slice) {
    char* const frame = frames.data() + slice * kMaxSliceBytes;
    const Layout from = run_at(values.data() + slice * kMaxSliceBytes, kMaxSliceBytes);
    total += made.emplace_back(frame, compression::compress(from, {frame, kMaxSliceBytes})).size();
  });
  const double unpacking = median_rate(kMaxSliceBytes, kSlices, [&](std::uint64_t slice) {
    require(compression::decompress(made[slice], run_at(back.data() + slice * kMaxSliceBytes, kMaxSliceBytes)),
            "a slice did not shrink");
  });
  require(std::memcmp(values.data(), back.data(), kTotalBytes) == 0, "the CPU has changed the values");
  fmt::print("  {:.3f} times smaller; one core compresses at {:.1f} GB/s, and decompresses at {:.1f}\n",
             static_cast<double>(kTotalBytes) / static_cast<double>(total), packing, unpacking);
}

std::uint64_t finish(const std::unique_ptr<GpuWork>& work) {
  while (!work->done()) continue;
  return work->value();
}

void on_gpu(const os::Mapping& values, const os::Mapping& frames, const os::Mapping& back) {
  const std::array pins = {gpu().pin(0, values.data(), kTotalBytes), gpu().pin(0, frames.data(), kTotalBytes),
                           gpu().pin(0, back.data(), kTotalBytes)};
  const std::array memory = {gpu().allocate(0, kTotalBytes), gpu().allocate(0, kTotalBytes),
                             gpu().allocate(0, kTotalBytes)};
  const Layout source = run_at(memory[0].get(), kTotalBytes);
  const Layout target = run_at(memory[1].get(), kTotalBytes);
  finish(gpu().copy(0, run_at(values.data(), kTotalBytes), source, 0));

  const auto time = [&](const char* name, std::uint64_t nbytes, char* frame, unsigned sms) {
    const Layout from = source.slice(0, nbytes);
    const Layout to = target.slice(0, nbytes);
    const double copying =
        median_rate(nbytes, 21, [&](std::uint64_t) { finish(gpu().copy(0, from, run_at(frame, nbytes), sms)); });
    const double packing =
        median_rate(nbytes, 21, [&](std::uint64_t) { finish(gpu().compress(0, from, {frame, nbytes}, sms)); });
    const double unpacking = median_rate(nbytes, 21, [&](std::uint64_t) {
      require(finish(gpu().decompress(0, frame, to, sms)) == 0, "the GPU has refused its own frame");
    });
    fmt::print("  {}: compresses at {:.0f} GB/s, and decompresses at {:.0f}; a copy runs at {:.0f}\n", name, packing,
               unpacking, copying);
  };
  time("256 MiB within the GPU", kTotalBytes, static_cast<char*>(memory[2].get()), 0);
  time("one slice through pinned memory", kMaxSliceBytes, frames.data(), Gpu::kSmsForHostCopies);
  std::memset(back.data(), 0, kTotalBytes);
  finish(gpu().copy(0, target, run_at(back.data(), kTotalBytes), 0));
  require(std::memcmp(values.data(), back.data(), kTotalBytes) == 0, "the GPU has changed the values");
}

void measure(const char* path) {
  const os::Mapping values(kTotalBytes);
  const os::Mapping frames(kTotalBytes);
  const os::Mapping back(kTotalBytes);
  std::ifstream file(path, std::ios::binary);
  const auto length = static_cast<std::uint64_t>(file.read(values.data(), kTotalBytes).gcount());
  require(length > 0, "a file is empty, or can't be read");
  for (std::uint64_t at = length; at < kTotalBytes; at += length)
    std::memcpy(values.data() + at, values.data(), std::min(length, kTotalBytes - at));
  std::memset(frames.data(), 0, kTotalBytes);
  std::memset(back.data(), 0, kTotalBytes);

  fmt::print("{}\n", path);
  on_cpu(values, frames, back);
  if (gpu_unavailable_reason(true).empty()) on_gpu(values, frames, back);
}

}  // namespace
}  // namespace crossdock

int main(int argc, char** argv) try {
  for (int index = 1; index < argc; ++index) crossdock::measure(argv[index]);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
