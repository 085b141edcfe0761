// OpenMP, or one thread where the compiler has none and so ignores its pragmas.
#pragma once

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace INSTRUCTIONS {

#if defined(_OPENMP)
constexpr bool kHasOpenMp = true;
#else
constexpr bool kHasOpenMp = false;
inline int omp_get_max_threads() { return 1; }
inline int omp_get_num_threads() { return 1; }
inline int omp_get_thread_num() { return 0; }
inline void omp_set_num_threads(int) {}
#endif

}  // namespace INSTRUCTIONS
