// The Python face of the kernels, and which builds of them this CPU can run.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "program.h"

namespace INSTRUCTIONS {

// Linux lends AMX's registers only to a process that asks for them.
bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// The builds that this CPU can run, fastest first.
nb::list runnable_builds() {
  nb::list builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such CPU has F16C too
    unsigned features = 0, amx_features = 0, more_features = 0, unused;  // older compilers know no names for these bits
    __get_cpuid_count(7, 0, &unused, &unused, &features, &amx_features);
    __get_cpuid_count(7, 1, &more_features, &unused, &unused, &unused);
    const bool wide_vnni = features >> 11 & 1, narrow_vnni = more_features >> 4 & 1, bfloat16 = more_features >> 5 & 1;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      const bool amx = (amx_features >> 22 & 1) && (amx_features >> 25 & 1);  // for bfloat16, and for int8
      if (wide_vnni && bfloat16 && amx && may_use_amx()) builds.append("amx");
      if (wide_vnni && bfloat16) builds.append("avx512_bf16");
      if (wide_vnni) builds.append("avx512_vnni");
      builds.append("avx512");
    }
    if (narrow_vnni) builds.append("avx2_vnni");
    builds.append("avx2");
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) builds.append("neon_dot");
#elif defined(__aarch64__) && defined(__APPLE__)
  builds.append("neon_dot");
#endif
  builds.append("portable");
  return builds;
}

void define(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("float32", Format::float32)
      .value("int8", Format::int8)
      .value("int4", Format::int4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu_and_mul", Activation::silu_and_mul)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("gelu_erf", Activation::gelu_erf)
      .value("gelu_quick", Activation::gelu_quick)
      .value("sigmoid", Activation::sigmoid)
      .value("silu", Activation::silu);
  nb::class_<Linear>(module, "Linear");
  nb::class_<Batch>(module, "Batch")
      .def(nb::init<Indices, Indices, Indices, Array<const int32_t, 2>, const Batch::Runs&>());
  using Setting = std::optional<float>;
  nb::class_<PagedCache>(module, "PagedCache")
      .def(nb::init<Pool, int, std::optional<Indices>, Setting, Setting, std::optional<Vector>>());
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<>())
      .def("pack", &Workspace::pack, nb::rv_policy::take_ownership)
      .def("attach", &Workspace::attach)
      .def("adapt", &Workspace::adapt, nb::arg().none())
      .def("dequantise", &Workspace::dequantise, unlocked)
      .def("rms_norm", &Workspace::rms_norm)
      .def("linear", &Workspace::linear, unlocked)
      .def("attention", &Workspace::attention, unlocked);
  nb::class_<Value>(module, "Value").def(nb::init<size_t, int64_t, bool>());
  nb::class_<Operand>(module, "Operand")
      .def(nb::init<Value, int64_t, int64_t, int64_t, std::optional<NormArrays>, float, std::optional<Rope>>());
  nb::class_<Result>(module, "Result").def(nb::init<Value, Activation, float, std::optional<Value>>());
  nb::class_<Program>(module, "Program")
      .def(nb::init<size_t>())
      .def("map", &Program::map)
      .def("product", &Program::product)
      .def("attention", &Program::attention)
      .def("gated", &Program::gated)
      .def("causal_conv", &Program::causal_conv)
      .def("delta_rule", &Program::delta_rule)
      .def("experts", &Program::experts)
      .def("keep", &Program::keep)
      .def("run", &Program::run, unlocked);
  module.def("runnable_builds", runnable_builds);
  module.def("key_step", [](bool is_bfloat16) { return is_bfloat16 ? kKeyStep<BFloat16> : kKeyStep<float>; });
  module.attr("has_openmp") = kHasOpenMp;
  module.def("use_threads", [](int count) { omp_set_num_threads(count); });
  module.def("release_threads", [] {
#if defined(_OPENMP)
    omp_pause_resource_all(omp_pause_soft);
#endif
  });
}

}  // namespace INSTRUCTIONS

// One more expansion, since NB_MODULE pastes its argument as it stands.
#define DEFINE_MODULE(name) NB_MODULE(name, module) { INSTRUCTIONS::define(module); }
DEFINE_MODULE(MODULE_NAME)
