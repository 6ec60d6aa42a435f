#include "tests/gpu/fake_gpus.h"

#include <map>
#include <random>

#include "crossdock/info.h"
#include "engine/os/system.h"

namespace crossdock::testing {
namespace {

namespace shim = cuda_shim;

std::mutex second_gpu_mutex;
std::map<std::uint64_t, std::uint64_t> on_second_gpu;  ///< The first address of each allocation, by its end.

bool is_on_second_gpu(std::uint64_t address) {
  const std::scoped_lock lock(second_gpu_mutex);
  const auto found = on_second_gpu.upper_bound(address);
  return found != on_second_gpu.end() && found->second <= address;
}

void require(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

}  // namespace

void show_gpu_twice() {
  static const std::array hooks = {
      shim::cuDeviceGetCount.intercept([](const auto& next, int* count) {
        const CUresult result = next(count);
        if (*count > 0) *count = 2;
        return result;
      }),
      shim::cuDeviceGet.intercept([](const auto&, CUdevice* device, int index) {
        *device = index;
        return CUDA_SUCCESS;
      }),
      shim::cuDeviceGetUuid.intercept([](const auto& next, CUuuid* uuid, CUdevice device) {
        const CUresult result = next(uuid, 0);
        uuid->bytes[0] = static_cast<char>(uuid->bytes[0] + device);
        return result;
      }),
      shim::cuDeviceGetName.intercept(
          [](const auto& next, char* name, int size, CUdevice) { return next(name, size, 0); }),
      shim::cuDeviceGetPCIBusId.intercept(
          [](const auto& next, char* id, int size, CUdevice) { return next(id, size, 0); }),
      shim::cuDeviceTotalMem.intercept([](const auto& next, std::size_t* bytes, CUdevice) { return next(bytes, 0); }),
      shim::cuDeviceGetAttribute.intercept(
          [](const auto& next, int* value, CUdevice_attribute name, CUdevice) { return next(value, name, 0); }),
      shim::cuDevicePrimaryCtxRetain.intercept(
          [](const auto& next, CUcontext* context, CUdevice) { return next(context, 0); }),
      shim::cuCtxEnablePeerAccess.intercept([](const auto&, CUcontext, unsigned) { return CUDA_SUCCESS; }),
      shim::cuPointerGetAttributes.intercept(
          [](const auto& next, unsigned count, CUpointer_attribute* names, void** values, CUdeviceptr address) {
            const CUresult result = next(count, names, values, address);
            for (unsigned index = 0; index < count && is_on_second_gpu(address); ++index) {
              if (names[index] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *static_cast<int*>(values[index]) = 1;
            }
            return result;
          }),
  };
}

Memory memory_on_second_gpu(std::uint64_t nbytes) {
  void* data = nullptr;
  require(cudaMalloc(&data, nbytes));
  require(cudaMemset(data, 0, nbytes));
  require(cudaDeviceSynchronize());
  const std::scoped_lock lock(second_gpu_mutex);
  on_second_gpu[os::address_of(data) + nbytes] = os::address_of(data);
  // The memory is never freed, so its addresses stay those of the second GPU.
  return {.data = data, .nbytes = nbytes, .place = kSecondGpu};
}

std::shared_ptr<void> fake_attribute(CUdevice_attribute attribute, int value) {
  return shim::cuDeviceGetAttribute.intercept(
      [=](const auto& next, int* out, CUdevice_attribute name, CUdevice device) {
        if (name != attribute) return next(out, name, device);
        *out = value;
        return CUDA_SUCCESS;
      });
}

KernelGrids::KernelGrids()
    : hook_(shim::cuLaunchKernel.intercept([this](const auto& next, CUfunction kernel, unsigned blocks, auto... rest) {
        const std::scoped_lock lock(mutex_);
        grids_.push_back(blocks);
        return next(kernel, blocks, rest...);
      })) {}

std::vector<unsigned> KernelGrids::take() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(grids_, {});
}

void copy_anywhere(std::uint64_t to, std::uint64_t from, std::size_t nbytes) {
  require(cudaMemcpyAsync(os::pointer(to), os::pointer(from), nbytes, cudaMemcpyDefault, cudaStreamPerThread));
  require(cudaStreamSynchronize(cudaStreamPerThread));
}

std::string bytes_of(const Region& region) {
  std::string bytes(region.nbytes(), 0);
  copy_anywhere(os::address_of(bytes.data()), os::address_of(region.memory().data), bytes.size());
  return bytes;
}

std::string fill_randomly(const Region& region, unsigned seed) {
  // A prime length keeps any two blocks of a power of two from being equal.
  std::string tile(1000003, 0);
  std::minstd_rand random(seed);
  for (char& byte : tile) byte = static_cast<char>(random() >> 8);
  std::string bytes;
  while (bytes.size() < region.nbytes()) bytes += tile;
  bytes.resize(region.nbytes());
  copy_anywhere(os::address_of(region.memory().data), os::address_of(bytes.data()), bytes.size());
  return bytes;
}

void GpuTest::SetUp() {
  if (info().gpus.empty()) GTEST_SKIP() << "needs a CUDA device";
}

}  // namespace crossdock::testing

int main(int count, char** arguments) {
  crossdock::testing::show_gpu_twice();
  ::testing::InitGoogleTest(&count, arguments);
  return RUN_ALL_TESTS();
}
