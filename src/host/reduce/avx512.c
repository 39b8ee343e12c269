/* The kernels for AVX-512. */
#include "host/reduce/kernels.h"

#if defined(__x86_64__)

#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#include "host/reduce/template.h"

INLINE void store_streaming(void *to, vector value) {
    _mm512_stream_si512(to, (__m512i)value);
}

INLINE unsigned any_f32_nan(vector a, vector b) {
    return _mm512_cmp_ps_mask((__m512)a, (__m512)b, _CMP_UNORD_Q);
}

INLINE unsigned any_f64_nan(vector a, vector b) {
    return _mm512_cmp_pd_mask((__m512d)a, (__m512d)b, _CMP_UNORD_Q);
}

INLINE vector widen_f16(halves elements) {
    return (vector)_mm512_cvtph_ps((__m256i)elements);
}

INLINE halves narrow_f16(vector values) {
    return (halves)_mm512_maskz_cvtps_ph(0xffff, (__m512)values, _MM_FROUND_TO_NEAREST_INT);
}

INLINE vector join_halves(halves lower, halves upper) {
    return (vector)_mm512_inserti64x4(_mm512_castsi256_si512((__m256i)lower), (__m256i)upper, 1);
}

INLINE vector interleave(vector even, vector odd) {
    return (vector)_mm512_mask_blend_epi16(0xaaaaaaaa, (__m512i)even, (__m512i)odd);
}

INLINE u16v subtract_or_zero(u16v from, u16v amount) {
    return (u16v)_mm512_subs_epu16((__m512i)from, (__m512i)amount);
}

const mu_kernel_set *mu_kernels_avx512(void) {
    __builtin_cpu_init();
    bool usable = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return usable ? &kernels : NULL;
}

#else

const mu_kernel_set *mu_kernels_avx512(void) {
    return NULL;
}

#endif
