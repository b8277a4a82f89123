// Times CUB's segmented reduction of the plain formula, on packed f32 log-probs. It sums in f32 and checks no input.
//
//   nvcc -O3 -std=c++17 -arch=native benches/cub_peer.cu -o cub_peer && ./cub_peer
//
// The cases have the names of `frontier-opd bench`, and lengths of the same distributions. Each result is
// checked, and then timed with events from a cold L2 cache. Prints a JSON line a case.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include <cub/device/device_reduce.cuh>
#include <cub/device/device_segmented_reduce.cuh>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

namespace {

constexpr int ROUNDS = 21, FLUSH_FLOATS = 64 << 20;

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "cub_peer: %s\n", cudaGetErrorString(error));
  exit(1);
}

template <class T>
struct OnGpu {
  T* data = nullptr;

  explicit OnGpu(const std::vector<T>& values) {
    check(cudaMalloc(&data, values.size() * sizeof(T)));
    check(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  }
  OnGpu(const OnGpu&) = delete;
  ~OnGpu() { cudaFree(data); }
};

// A token's signed gap, and its absolute one.
struct Gaps {
  const float *student, *teacher;

  __host__ __device__ float2 operator()(int token) const {
    const float gap = student[token] - teacher[token];
    return {gap, fabsf(gap)};
  }
};

struct AddBoth {
  __host__ __device__ float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

struct Case {
  int responses, columns;
  std::string lengths;
};

std::vector<int> draw_offsets(const Case& shape, std::mt19937& random) {
  std::uniform_int_distribution<int> ragged((shape.columns + 7) / 8, shape.columns);
  std::lognormal_distribution<double> skewed(std::log(shape.columns) - 0.5, 1.0);
  const bool is_skewed = shape.lengths == "skewed";
  std::vector<int> lengths(shape.responses), offsets{0};
  for (int& length : lengths) length = is_skewed ? std::max(1, int(std::lround(skewed(random)))) : ragged(random);
  for (int i = 0; is_skewed && i < 4; i++) lengths[random() % lengths.size()] = shape.responses * shape.columns / 100;
  for (const int length : lengths) offsets.push_back(offsets.back() + length);
  return offsets;
}

// The median seconds of `work` on the GPU, and on the host. `flush` empties the cache, and hides the launch's delay.
template <class Flush, class Work>
std::pair<double, double> time_cold(Flush flush, Work work) {
  cudaEvent_t start, end;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&end));
  std::vector<double> on_gpu, on_host;
  for (int round = 0; round < ROUNDS; round++) {
    flush();
    check(cudaEventRecord(start));
    const auto before = std::chrono::steady_clock::now();
    work();
    on_host.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - before).count());
    check(cudaEventRecord(end));
    check(cudaEventSynchronize(end));
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, start, end));
    on_gpu.push_back(milliseconds / 1e3);
  }
  std::sort(on_gpu.begin(), on_gpu.end());
  std::sort(on_host.begin(), on_host.end());
  return {on_gpu[ROUNDS / 2], on_host[ROUNDS / 2]};
}

template <class Flush>
void run(const Case& shape, Flush flush) {
  std::mt19937 random(42);
  const std::vector<int> offsets = draw_offsets(shape, random);
  std::vector<float> student(offsets.back()), teacher(offsets.back());
  std::uniform_real_distribution<float> log_prob(-4, 0);
  for (size_t token = 0; token < student.size(); token++)
    student[token] = log_prob(random), teacher[token] = log_prob(random);

  std::vector<float2> sums(shape.responses);
  const OnGpu<float> gpu_student(student), gpu_teacher(teacher);
  const OnGpu<int> gpu_offsets(offsets);
  const OnGpu<float2> gpu_sums(sums);
  const auto gaps =
      thrust::make_transform_iterator(thrust::counting_iterator<int>(0), Gaps{gpu_student.data, gpu_teacher.data});
  size_t scratch_bytes = 0;
  const auto reduce = [&](void* scratch) {
    check(cub::DeviceSegmentedReduce::Reduce(scratch, scratch_bytes, gaps, gpu_sums.data, shape.responses,
                                             gpu_offsets.data, gpu_offsets.data + 1, AddBoth{}, float2{0, 0}));
  };
  reduce(nullptr);
  const OnGpu<char> scratch{std::vector<char>(scratch_bytes + 1)};
  reduce(scratch.data);

  const std::string name =
      std::to_string(shape.responses) + "x" + std::to_string(shape.columns) + " f32 " + shape.lengths;
  check(cudaMemcpy(sums.data(), gpu_sums.data, sums.size() * sizeof(float2), cudaMemcpyDeviceToHost));
  for (int response = 0; response < shape.responses; response++) {
    double signed_sum = 0, absolute_sum = 0;
    for (int token = offsets[response]; token < offsets[response + 1]; token++) {
      const double gap = double(student[token]) - teacher[token];
      signed_sum += gap, absolute_sum += std::abs(gap);
    }
    const double error = std::abs(sums[response].x - signed_sum) + std::abs(sums[response].y - absolute_sum);
    if (!(error <= 1e-4 * (1 + absolute_sum))) {
      fprintf(stderr, "cub_peer: %s: response %d is wrong, so it was not timed\n", name.c_str(), response);
      exit(1);
    }
  }
  const auto [seconds, host_seconds] = time_cold(flush, [&] { reduce(scratch.data); });
  printf("{\"case\":\"%s\",\"tokens\":%d,\"seconds\":%g,\"host_seconds\":%g}\n", name.c_str(), offsets.back(), seconds,
         host_seconds);
  fflush(stdout);
}

}  // namespace

int main() {
  const OnGpu<float> filler{std::vector<float>(FLUSH_FLOATS)}, total{std::vector<float>(1)};
  size_t scratch_bytes = 0;
  check(cub::DeviceReduce::Sum(nullptr, scratch_bytes, filler.data, total.data, FLUSH_FLOATS));
  const OnGpu<char> scratch{std::vector<char>(scratch_bytes + 1)};
  const auto flush = [&] {
    check(cub::DeviceReduce::Sum(scratch.data, scratch_bytes, filler.data, total.data, FLUSH_FLOATS));
  };
  const Case cases[] = {{1920, 512, "ragged packed"},   {65536, 512, "ragged packed"}, {4096, 8192, "ragged packed"},
                        {2097152, 31, "ragged packed"}, {1048576, 16, "skewed"},       {65536, 512, "skewed"}};
  for (const Case& shape : cases) run(shape, flush);
}
