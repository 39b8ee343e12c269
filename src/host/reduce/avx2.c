/* The kernels for AVX2 with F16C. */
#include "host/reduce/kernels.h"

#if defined(__x86_64__)

#include <cpuid.h>
#include <immintrin.h>

#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c")))
#include "host/reduce/template.h"

INLINE void store_streaming(void *to, vector value) {
    _mm256_stream_si256(to, (__m256i)value);
}

INLINE unsigned any_f32_nan(vector a, vector b) {
    return _mm256_movemask_ps(_mm256_cmp_ps((__m256)a, (__m256)b, _CMP_UNORD_Q));
}

INLINE unsigned any_f64_nan(vector a, vector b) {
    return _mm256_movemask_pd(_mm256_cmp_pd((__m256d)a, (__m256d)b, _CMP_UNORD_Q));
}

INLINE vector widen_f16(halves elements) {
    return (vector)_mm256_cvtph_ps((__m128i)elements);
}

INLINE halves narrow_f16(vector values) {
    return (halves)_mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT);
}

INLINE vector join_halves(halves lower, halves upper) {
    return (vector)_mm256_set_m128i((__m128i)upper, (__m128i)lower);
}

INLINE vector interleave(vector even, vector odd) {
    return (vector)_mm256_blend_epi16((__m256i)even, (__m256i)odd, 0xaa);
}

INLINE u16v subtract_or_zero(u16v from, u16v amount) {
    return (u16v)_mm256_subs_epu16((__m256i)from, (__m256i)amount);
}

const mu_kernel_set *mu_kernels_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") ? &kernels : NULL;
}

#else

const mu_kernel_set *mu_kernels_avx2(void) {
    return NULL;
}

#endif
