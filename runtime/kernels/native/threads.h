// OpenMP, or one thread where the compiler has none and so ignores its pragmas.
#pragma once

#if defined(_OPENMP)
#include <omp.h>
#else
namespace INSTRUCTIONS {

inline int omp_get_max_threads() { return 1; }
inline int omp_get_num_threads() { return 1; }
inline int omp_get_thread_num() { return 0; }

}  // namespace INSTRUCTIONS
#endif
