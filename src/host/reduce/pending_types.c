/* Stands in until src/op defines these. */
#include "op/signature.h"
__attribute__((weak)) const mu_dtype_info mu_dtypes[] = {
    {"i8", 1, 0},  {"u8", 1, 0},     {"i16", 2, 0},    {"i32", 4, 0},  {"u32", 4, 0},
    {"i64", 8, 0}, {"u64", 8, 0},    {"f16", 2, 1},    {"bf16", 2, 1}, {"f32", 4, 1},
    {"f64", 8, 1}, {"f8e4m3", 1, 1}, {"f8e5m2", 1, 1}, {"bool", 1, 0}};
__attribute__((weak)) const char *muster_dtype_name(muster_dtype d) {
    return mu_dtypes[d].name;
}
__attribute__((weak)) const char *muster_op_name(muster_op d) {
    return (const char *[]){"sum", "prod", "min", "max", "avg", "and", "or", "xor"}[d];
}
