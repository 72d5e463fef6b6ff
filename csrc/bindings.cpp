// The Python module. Tensors arrive by DLPack, and every shape is checked here, before a kernel sees a pointer.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "cpu/kernels.h"
#include "cuda_build.h"  // written by cuda/build.py
#ifdef GRPO_CUDA
#include "cuda/kernels.h"
#endif

namespace nb = nanobind;

namespace grpo {
namespace {

using Array = nb::ndarray<>;
using ActivationTuple = std::tuple<float, float, bool>;

void require(bool holds, const char* name, const char* problem) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + problem);
}

void require_contiguous(const Array& array, const char* name) {
  int64_t expected = 1;
  for (size_t axis = array.ndim(); axis-- > 0 && array.size() > 0;) {
    require(array.shape(axis) == 1 || array.stride(axis) == expected, name, "must be contiguous");
    expected *= static_cast<int64_t>(array.shape(axis));
  }
}

// The data of an array that goes with `logits`, once its type, shape and device are known to fit.
template <class T>
T* checked(const Array& array, const char* name, const Array& logits, std::initializer_list<size_t> shape,
           nb::dlpack::dtype dtype = nb::dtype<T>()) {
  require(array.dtype() == dtype, name, "has the wrong dtype");
  require(array.device_type() == logits.device_type() && array.device_id() == logits.device_id(), name,
          "is not on the logits' device");
  require(array.ndim() == shape.size(), name, "has the wrong number of dimensions");
  size_t axis = 0;
  for (const size_t size : shape) require(array.shape(axis++) == size, name, "does not match the logits' shape");
  require_contiguous(array, name);
  return static_cast<T*>(array.data());
}

template <class Record>
Record* checked_records(const Array& array, const char* name, const Array& logits, size_t count) {
  return reinterpret_cast<Record*>(checked<float>(array, name, logits, {count, sizeof(Record) / sizeof(float)}));
}

Dtype dtype_of(const Array& array, const char* name) {
  using Code = nb::dlpack::dtype_code;
  const nb::dlpack::dtype dtype = array.dtype();
  if (dtype == nb::dtype<float>()) return Dtype::float32;
  const Code code = static_cast<Code>(dtype.code);
  require(dtype.bits == 16 && (code == Code::Float || code == Code::Bfloat), name,
          "must be float32, float16 or bfloat16");
  return code == Code::Float ? Dtype::float16 : Dtype::bfloat16;
}

struct CpuKernels {
  const cpu::Kernels* kernels;

  static constexpr bool kHalfTiles = false;
  static void accept(const Array& array, const char* name) {
    require(array.device_type() == nb::device::cpu::value, name, "must be on the CPU");
  }
  static int checked_threads(uintptr_t threads) {
    require(threads >= 1 && threads <= 65536, "threads", "is out of range");
    return static_cast<int>(threads);
  }
  void run(const Fold& job, uintptr_t threads) const { kernels->fold(job, checked_threads(threads)); }
  void run(const Differentiate& job, uintptr_t threads) const {
    kernels->differentiate(job, checked_threads(threads));
  }
  void run(const ScoreRows& job, uintptr_t threads) const { kernels->score_rows(job, checked_threads(threads)); }
  void run(const DifferentiateRows& job, uintptr_t threads) const {
    kernels->differentiate_rows(job, checked_threads(threads));
  }
};

#ifdef GRPO_CUDA
struct CudaKernels {
  static constexpr bool kHalfTiles = true;
  static void accept(const Array& array, const char* name) {
    require(array.device_type() == nb::device::cuda::value, name, "must be on a CUDA device");
  }
  void run(const Fold& job, uintptr_t stream) const { cuda::fold(job, stream); }
  void run(const Differentiate& job, uintptr_t stream) const { cuda::differentiate(job, stream); }
  void run(const ScoreRows& job, uintptr_t stream) const { cuda::score_rows(job, stream); }
  void run(const DifferentiateRows& job, uintptr_t stream) const { cuda::differentiate_rows(job, stream); }
};
#endif

template <class Kernels>
Tile checked_tile(const Array& tile, const std::optional<Array>& bias, const Array& targets, int64_t first_column,
                  ActivationTuple activation) {
  require(tile.ndim() == 2, "tile", "must have two dimensions");
  require(first_column >= 0, "first_column", "must not be negative");
  require_contiguous(tile, "tile");
  Kernels::accept(tile, "tile");
  require(Kernels::kHalfTiles || tile.dtype() == nb::dtype<float>(), "tile", "must be float32 on the CPU");
  const auto [inner, outer, capped] = activation;
  return {tile.data(),
          dtype_of(tile, "tile"),
          static_cast<int64_t>(tile.shape(0)),
          static_cast<int64_t>(tile.shape(1)),
          first_column,
          bias ? checked<float>(*bias, "bias", tile, {tile.shape(1)}) : nullptr,
          checked<int64_t>(targets, "targets", tile, {tile.shape(0)}),
          {inner, outer, capped}};
}

// `where` is the number of threads on a CPU, and the stream on a GPU.
template <class Kernels>
void fold(const Kernels& kernels, const Array& tile, const std::optional<Array>& bias, const Array& targets,
          int64_t first_column, ActivationTuple activation, const Array& sums, const std::optional<Array>& direction,
          float gain, uintptr_t where) {
  Fold job{checked_tile<Kernels>(tile, bias, targets, first_column, activation),
           checked_records<RowSums>(sums, "sums", tile, tile.shape(0)), nullptr, 0, gain};
  if (direction) {
    require(direction->ndim() == 2, "direction", "must have two dimensions");
    job.direction = checked<float>(*direction, "direction", tile, {tile.shape(0), direction->shape(1)});
    job.hidden_size = static_cast<int64_t>(direction->shape(1));
  }
  nb::gil_scoped_release unlocked;
  kernels.run(job, where);
}

template <class Kernels>
void differentiate(const Kernels& kernels, const Array& tile, const std::optional<Array>& bias, const Array& targets,
                   int64_t first_column, ActivationTuple activation, const Array& gradients, uintptr_t where) {
  const Differentiate job{checked_tile<Kernels>(tile, bias, targets, first_column, activation),
                          checked_records<RowGradient>(gradients, "gradients", tile, tile.shape(0))};
  nb::gil_scoped_release unlocked;
  kernels.run(job, where);
}

template <class Kernels>
Rows checked_rows(const Array& data, const Array& starts, const Array& targets, int64_t vocabulary, float scale) {
  require(data.ndim() == 1, "data", "must have one dimension");
  require(starts.ndim() == 1, "starts", "must have one dimension");
  require(vocabulary > 0, "vocabulary", "must be positive");
  require_contiguous(data, "data");
  Kernels::accept(data, "data");
  return {data.data(),
          dtype_of(data, "data"),
          static_cast<int64_t>(data.size()),
          static_cast<int64_t>(starts.size()),
          vocabulary,
          checked<int64_t>(starts, "starts", data, {starts.size()}),
          checked<int64_t>(targets, "targets", data, {starts.size()}),
          scale};
}

template <class Kernels>
void score_rows(const Kernels& kernels, const Array& data, const Array& starts, const Array& targets,
                int64_t vocabulary, float scale, const Array& scores, uintptr_t where) {
  const ScoreRows job{checked_rows<Kernels>(data, starts, targets, vocabulary, scale),
                      checked_records<RowScore>(scores, "scores", data, starts.size())};
  nb::gil_scoped_release unlocked;
  kernels.run(job, where);
}

template <class Kernels>
void differentiate_rows(const Kernels& kernels, const Array& data, const Array& starts, const Array& targets,
                        int64_t vocabulary, float scale, const Array& gradients, const Array& into,
                        const Array& places, uintptr_t where) {
  require(into.ndim() == 2, "into", "must have two dimensions");
  const DifferentiateRows job{
      checked_rows<Kernels>(data, starts, targets, vocabulary, scale),
      checked_records<RowGradient>(gradients, "gradients", data, starts.size()),
      checked<void>(into, "into", data, {into.shape(0), static_cast<size_t>(vocabulary)}, data.dtype()),
      static_cast<int64_t>(into.shape(0)), checked<int64_t>(places, "places", data, {starts.size()})};
  nb::gil_scoped_release unlocked;
  kernels.run(job, where);
}

template <class Kernels>
nb::class_<Kernels> bind(nb::module_& module, const char* name) {
  using nb::literals::operator""_a;
  return nb::class_<Kernels>(module, name)
      .def("fold", fold<Kernels>, "tile"_a, "bias"_a.none(), "targets"_a, "first_column"_a, "activation"_a, "sums"_a,
           "direction"_a.none(), "gain"_a, "where"_a)
      .def("differentiate", differentiate<Kernels>, "tile"_a, "bias"_a.none(), "targets"_a, "first_column"_a,
           "activation"_a, "gradients"_a, "where"_a)
      .def("score_rows", score_rows<Kernels>, "data"_a, "starts"_a, "targets"_a, "vocabulary"_a, "scale"_a,
           "scores"_a, "where"_a)
      .def("differentiate_rows", differentiate_rows<Kernels>, "data"_a, "starts"_a, "targets"_a, "vocabulary"_a,
           "scale"_a, "gradients"_a, "into"_a, "places"_a, "where"_a);
}

}  // namespace
}  // namespace grpo

NB_MODULE(_grpo_kernels, module) {
  using namespace grpo;
  nb::set_leak_warnings(false);  // Back ends are cached for the life of the process.

  bind<CpuKernels>(module, "CpuKernels").def_prop_ro("name", [](const CpuKernels& self) { return self.kernels->name; });
  module.def("cpu_kernels", [] {
    std::vector<CpuKernels> supported;
    for (auto kernels = cpu::supported_kernels(); *kernels; ++kernels) supported.push_back({*kernels});
    return supported;
  });

  module.attr("cuda_build") = kCudaBuild;
#ifdef GRPO_CUDA
  bind<CudaKernels>(module, "CudaKernels")
      .def_prop_ro("max_columns", [](const CudaKernels&) { return cuda::kMaxColumns; })
      .def("obstacle", [](const CudaKernels&) { return cuda::obstacle(); });
  module.def("cuda_kernels", [] { return CudaKernels{}; });
#else
  module.def("cuda_kernels", [] { return nb::none(); });
#endif
}
