// Runs kernels for sanitized.py, which sends their arguments down a pipe. In a program of its own, a sanitizer's
// report ends no test run, and every array gets an allocation of exactly its size.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

#ifdef GRPO_VARIANT
#include "cpu/kernels.h"
namespace grpo::cpu {
extern const Kernels GRPO_VARIANT;
}
#define RUN(kernel, job) grpo::cpu::GRPO_VARIANT.kernel(job, second_run ? 1 : 2)
#else
#include "cuda/kernels.h"
#include "cuda_runtime.h"
#define RUN(kernel, job) (emulation::backwards = second_run, grpo::cuda::kernel(job, 0))
#endif

namespace {

using namespace grpo;

void receive(void* into, size_t bytes) {
  if (std::fread(into, 1, bytes, stdin) != bytes) std::exit(0);
}

template <class T>
T receive() {
  T value;
  receive(&value, sizeof(value));
  return value;
}

class Array {
 public:
  // `bytes` is negative for a null pointer. The data lies `offset` bytes past an aligned address, as the tensor's did.
  Array(int64_t bytes, int64_t offset) : bytes_(bytes), offset_(offset) {
    if (bytes >= 0) memory_.reset(static_cast<char*>(std::malloc(offset + bytes)));
  }
  Array(const Array& other) : Array(other.bytes_, other.offset_) {
    if (size() > 0) std::memcpy(data(), other.data(), size());
  }
  size_t size() const { return bytes_ < 0 ? 0 : bytes_; }
  template <class T = char>
  T* data() const {
    return memory_ ? reinterpret_cast<T*>(memory_.get() + offset_) : nullptr;
  }

 private:
  int64_t bytes_, offset_;
  std::unique_ptr<char, void (*)(void*)> memory_{nullptr, std::free};
};

// Hands out the arguments in the order in which sanitized.py lists them.
struct Request {
  std::vector<double> numbers;
  std::vector<Array> arrays;
  size_t next_number = 0, next_array = 0;

  int64_t integer() { return static_cast<int64_t>(numbers.at(next_number++)); }
  float real() { return static_cast<float>(numbers.at(next_number++)); }
  Dtype dtype() { return static_cast<Dtype>(integer()); }
  template <class T>
  T* array() {
    return arrays.at(next_array++).data<T>();
  }
  Tile tile() {
    return {array<char>(),  dtype(),          integer(), integer(), integer(),
            array<float>(), array<int64_t>(), {real(), real(), integer() != 0}};
  }
  Rows rows() {
    return {array<char>(), dtype(), integer(), integer(), integer(), array<int64_t>(), array<int64_t>(), real()};
  }
};

Request receive_request() {
  Request request;
  for (int64_t left = receive<int64_t>(); left > 0; --left) request.numbers.push_back(receive<double>());
  for (int64_t left = receive<int64_t>(); left > 0; --left) {
    const int64_t bytes = receive<int64_t>(), offset = receive<int64_t>();
    const Array& array = request.arrays.emplace_back(bytes, offset);
    if (array.size() > 0) receive(array.data(), array.size());
  }
  return request;
}

void run(Request& in, bool second_run) {
  switch (in.integer()) {
    case 0: return RUN(fold, (Fold{in.tile(), in.array<RowSums>(), in.array<float>(), in.integer(), in.real()}));
    case 1: return RUN(differentiate, (Differentiate{in.tile(), in.array<RowGradient>()}));
    case 2: return RUN(score_rows, (ScoreRows{in.rows(), in.array<RowScore>()}));
    case 3:
      return RUN(differentiate_rows, (DifferentiateRows{in.rows(), in.array<RowGradient>(), in.array<char>(),
                                                        in.integer(), in.array<int64_t>()}));
    default: throw std::runtime_error("no such kernel");
  }
}

// Every job runs twice, with its threads in another order. Without a race, that changes no bit.
void serve() {
  Request first = receive_request(), second = first;
  run(first, false);
  run(second, true);
  for (size_t index = 0; index < first.arrays.size(); ++index) {
    const Array& array = first.arrays[index];
    if (array.size() == 0) continue;
    if (std::memcmp(array.data(), second.arrays[index].data(), array.size()) != 0) {
      throw std::runtime_error("race: the result depends on the order of the threads");
    }
    std::fwrite(array.data(), 1, array.size(), stdout);
  }
  std::fputc('.', stdout);
  std::fflush(stdout);
}

}  // namespace

int main() {
  try {
    for (;;) serve();
  } catch (const std::runtime_error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
