#include "gpu_memory.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *find(const char *name) {
    static void *driver;
    driver = driver ? driver : dlopen("libcuda.so.1", RTLD_NOW);
    void *function = driver ? dlsym(driver, name) : NULL;
    if (!function) {
        fprintf(stderr, "cannot use the CUDA driver: %s\n", dlerror());
        exit(EXIT_FAILURE);
    }
    return function;
}

static void check_result(const char *name, int result) {
    if (result != 0) {
        fprintf(stderr, "%s failed with CUDA error %d\n", name, result);
        exit(EXIT_FAILURE);
    }
}

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `types` is a list of parameters */
#define DRIVER(name, types, ...) check_result(#name, ((int(*) types)find(#name))(__VA_ARGS__))

int gpu_count(void) {
    int count = 0;
    DRIVER(cuInit, (unsigned), 0);
    DRIVER(cuDeviceGetCount, (int *), &count);
    return count;
}

void gpu_use(int ordinal) {
    int device = 0;
    void *context = NULL;
    DRIVER(cuInit, (unsigned), 0);
    DRIVER(cuDeviceGet, (int *, int), &device, ordinal);
    DRIVER(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
    DRIVER(cuCtxSetCurrent, (void *), context);
}

void *gpu_allocate(size_t bytes) {
    void *memory = NULL;
    DRIVER(cuMemAlloc_v2, (void **, size_t), &memory, bytes);
    return memory;
}

void gpu_free(void *memory) {
    DRIVER(cuMemFree_v2, (void *), memory);
}

void gpu_upload(void *to, const void *from, size_t bytes) {
    DRIVER(cuMemcpyHtoD_v2, (void *, const void *, size_t), to, from, bytes);
}

void gpu_download(void *to, const void *from, size_t bytes) {
    DRIVER(cuMemcpyDtoH_v2, (void *, const void *, size_t), to, from, bytes);
}
